"""Hands the translation of a project's own YAML to the job. It may hold API keys, so it is on no command line.

It is in no override either: Hydra prints those when a job fails, and cannot spell every name.
"""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from verl_compat.config.tree import Flat, nest
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override
    from omegaconf import DictConfig

#: This override says which of the program's configs gets the settings. Without them, Hydra refuses it.
MARK = "verl_compat_own_yaml=translated"
_DESCRIPTOR = "VERL_COMPAT_OWN_SETTINGS"


class OwnSettings(NamedTuple):
    values: Flat
    deleted: list[str]


def hand_over(settings: OwnSettings) -> None:
    """To the program that takes this process's place, in a file that has no name."""
    with tempfile.TemporaryFile() as file:
        pickle.dump(settings, file)
        file.seek(0)
        os.set_inheritable(descriptor := os.dup(file.fileno()), True)
    os.environ[_DESCRIPTOR] = str(descriptor)


def take() -> None:
    if descriptor := os.environ.pop(_DESCRIPTOR, None):
        with open(int(descriptor), "rb") as file:
            put_before_overrides.apply(pickle.load(file))


@patch("hydra._internal.config_loader_impl:ConfigLoaderImpl._apply_overrides_to_config")
def put_before_overrides(
    settings: OwnSettings, apply: Original, overrides: Sequence[Override], config: DictConfig
) -> None:
    """Hydra takes settings only from YAML files that the config names, and from the command line."""
    from omegaconf import OmegaConf, open_dict

    others = [override for override in overrides if override.input_line != MARK]
    if len(others) < len(overrides):
        with open_dict(config):
            config.merge_with(nest(settings.values))
            for section, _, name in (key.rpartition(".") for key in settings.deleted):
                del OmegaConf.select(config, section)[name]
    apply(others, config)
