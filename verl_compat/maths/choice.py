"""Whose maths a job gets. docs/numbers.md has the same rows, in the same order."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import (
    INSTALLED,
    KEY,
    SETTLED,
    SOURCE_KEY,
    SOURCE_VARIABLE,
    STABLE,
    Maths,
    Rule,
    maths_of,
    maths_of_source,
    parse_like,
)
from verl_compat.checkpoints import record
from verl_compat.errors import ConfigError
from verl_compat.installed import choices
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from omegaconf import DictConfig


#: `verl-compat run --like` sets this, for a program that takes no overrides.
VARIABLE = "VERL_COMPAT_LIKE"
#: With `Rule.FIXED_MINI_BATCHES` the trainer shuffles, since each rank could only shuffle its own part.
SHUFFLE_SEED = f"{SETTLED}.shuffle_seed"


def installed() -> Maths:
    """Of the installed release's default workers and trainer."""
    return maths_of_source(detect().release)


def has_default_workers(config: DictConfig) -> bool:
    """False for the engine workers of 0.7, whose maths are those of no release."""
    return choices.uses_engine(config) == (Rule.WHOLE_BATCH_POLICY_LOSS in installed().rules)


def asked_for(config: DictConfig) -> str | None:
    value = _select(config, KEY) or os.environ.get(VARIABLE)
    return parse_like(value) if value else None


def implied(config: DictConfig, checkpoint: Path | None) -> str:
    """The value of `KEY` for a job that does not set it, and that resumes `checkpoint` if there is one."""
    if checkpoint and (recorded := record.maths_in(checkpoint)):
        return recorded
    source = _select(config, SOURCE_KEY) or os.environ.get(SOURCE_VARIABLE)
    if not source or source == INSTALLED:
        return INSTALLED if source or checkpoint else STABLE
    maths, own = maths_of_source(source), installed()
    if checkpoint and maths.rules != own.rules and record.is_format_2(checkpoint):
        raise ConfigError(
            f"{checkpoint} does not record its maths. This job was written for verl {source}, but the verl_compat "
            f"that saved it took the installed release's maths unless {KEY} was set. Set {KEY} as it was then. If it "
            f"was not set, give it the release that saved the checkpoint, such as +{KEY}={own.name}."
        )
    has_default_trainer = choices.uses_v1(config) == (Rule.ALWAYS_BALANCES in own.rules)
    # A job that runs on the release that it was written for is right with any workers and trainer.
    return INSTALLED if maths == own and not (has_default_workers(config) and has_default_trainer) else maths.name


def chosen(config: DictConfig) -> Maths | None:
    """The maths of a settled config. None for `like=installed`."""
    name = _select(config, KEY)
    return None if name in (None, INSTALLED) else maths_of(str(name))


def _select(config: DictConfig, key: str) -> object:
    from omegaconf import OmegaConf

    return OmegaConf.select(config, key)
