"""Saves and loads the worker groups of a loop that is not verl's."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.native import resuming, saved_models
from verl_compat.native.like import record

if TYPE_CHECKING:
    from omegaconf import DictConfig


def save(config: DictConfig, groups: dict[str, Any], folder: Path, step: int) -> None:
    """`groups` are by role, and `folder` is absolute."""
    record.write(folder, config)
    for role, group in groups.items():
        group.save_checkpoint(str(folder / role), None, step)
    saved_models.make_portable(folder)


def check(config: DictConfig, groups: dict[str, Any], folder: Path, *, as_configured: bool) -> Path:
    """Refuse what cannot be loaded, before any role is. Returns the folder to load."""
    if missing := [str(folder / role) for role in groups if not (folder / role).is_dir()]:
        raise FileNotFoundError(f"No checkpoint at {' or '.join(missing)}. Pass the folder given to save().")
    # Groups that the caller brought may not be as the config says.
    if as_configured:
        resuming.check_roles(config, folder, tuple(groups))
    return folder


def load(groups: dict[str, Any], folder: Path) -> None:
    for role, group in groups.items():
        group.load_checkpoint(str(folder / role), del_local_after_load=False)
