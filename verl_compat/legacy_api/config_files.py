"""Gives Hydra the older release's YAML files, from the catalog, wherever a program names verl's config folder."""

from __future__ import annotations

import posixpath
import re
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from verl_compat.catalog import config_files
from verl_compat.config.composition import VerlFolder
from verl_compat.config.tree import nest
from verl_compat.installed.patching import patch

_VERL_FOLDER = re.compile(r"(?:^|/)verl[/.]trainer[/.]config/?$")


@patch("hydra._internal.hydra:Hydra.compose_config")
def compose_older_config(source: str, compose: Any, *args: object, **options: object) -> DictConfig:
    """An older program's config and overrides need the YAML files of its own release.

    Only `hydra.main` and `hydra.compose` come here. Our own `build` goes past them, and gets the installed files.
    """
    from verl_compat.legacy_api import older_config
    from verl_compat.trainer import hosting

    _use_older_files(compose.__self__.config_loader.repository, source)
    with _keep_older_files.apply(source):
        config = compose(*args, **options)
    if older_config.is_whole(config):
        older_config.check_at_start(config)
        hosting.refuse(*hosting.unread_keys(config))
    return config


@patch("hydra._internal.config_repository:ConfigRepository.initialize_sources")
def _keep_older_files(source: str, initialize: Any, *args: object, **options: object) -> None:
    """Hydra lists its folders again when a config has a search path of its own."""
    initialize(*args, **options)
    _use_older_files(initialize.__self__, source)


def _use_older_files(repository: ConfigRepository, source: str) -> None:
    repository.sources = [
        _OlderFolder(folder, source) if _VERL_FOLDER.search(folder.path) else folder for folder in repository.sources
    ]


class _OlderFolder(ConfigSource):
    def __init__(self, named: ConfigSource, release: str) -> None:
        super().__init__(named.provider, f"file://{named.path}")
        self._folder = VerlFolder(release)

    @staticmethod
    def scheme() -> str:
        return "file"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return not config_path or self._folder.has_group(posixpath.normpath(config_path))

    def is_config(self, config_path: str) -> bool:
        return self._folder.file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._folder.file(config_path)
        assert file is not None
        values = dict(file.values)
        header = {"package": values.pop(config_files.PACKAGE, None)}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(nest(values)), header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        group = posixpath.join(self._folder.path, config_path, "")
        inside = [
            file.removeprefix(group) for file in config_files.files(self._folder.release) if file.startswith(group)
        ]
        kinds = {name.partition("/")[0]: ObjectType.GROUP if "/" in name else ObjectType.CONFIG for name in inside}
        return sorted(name for name, kind in kinds.items() if results_filter in (None, kind))
