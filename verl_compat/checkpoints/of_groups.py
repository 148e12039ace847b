"""Saves and loads the worker groups of a loop that is not verl's."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.checkpoints import anywhere, output_folder, overwriting, record, resuming, saved_models
from verl_compat.errors import VerlCompatError

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.installed.protocols import WorkerGroup


def save(config: DictConfig, groups: Mapping[str, WorkerGroup], folder: Path, step: int) -> None:
    """`groups` are by role, and `folder` is absolute. This process's disk is not written to."""
    draft, disks = folder / overwriting.DRAFT, overwriting.Disks(groups.values(), here=False)
    with _locked(folder, disks), output_folder.naming_full_disk(folder):
        if any(anywhere.each(overwriting.has_leftovers, folder)):
            overwriting.recover(folder, anywhere.in_turn)
        disks.add_holders(folder)
        disks.prepare_to_save()
        try:
            disks.each(overwriting.keep_old, folder)
            disks.each(overwriting.begin_draft, folder)
            disks.each(record.write, draft, config)
            for role, group in groups.items():
                group.save_checkpoint(str(draft / role), None, step)
            disks.await_background_saves()
            disks.each(saved_models.make_portable, draft)
        except BaseException:
            # The workers may be dead or stuck. The next save clears their disks.
            shutil.rmtree(draft, ignore_errors=True)
            raise
        overwriting.keep_new(folder, disks.each)


def check(config: DictConfig, groups: Mapping[str, WorkerGroup], folder: Path, *, as_configured: bool) -> Path:
    """End a save that was cut off, and refuse what cannot be loaded, before any role is. Returns the folder to load."""
    disks = overwriting.Disks(groups.values(), here=False)
    if any(anywhere.each(overwriting.has_leftovers, folder)):
        with _locked(folder, disks):
            overwriting.recover(folder, anywhere.in_turn)
    if missing := [str(folder / role) for role in groups if not any(disks.each(Path.is_dir, folder / role))]:
        raise FileNotFoundError(
            f"No checkpoint at {' or '.join(missing)} on the workers' nodes. Pass the folder given to save()."
        )
    # Groups that the caller brought may not be as the config says.
    if as_configured:
        resuming.check_roles(config, folder, tuple(groups))
    return folder


def load(groups: Mapping[str, WorkerGroup], folder: Path) -> None:
    disks = overwriting.Disks(groups.values(), here=False)
    disks.prepare_to_load()
    saved_at = disks.each(_saved_at, folder)
    for role, group in groups.items():
        group.load_checkpoint(str(folder / role), del_local_after_load=False)
    if disks.each(_saved_at, folder) != saved_at:
        raise VerlCompatError(f"Another process saved into {folder} while it was being loaded. Load it again.")


def _locked(folder: Path, disks: overwriting.Disks) -> ExitStack:
    """Against another `Workers`, and against a trainer whose output folder or checkpoint this is."""
    with ExitStack() as locks:
        if folder.name.startswith("global_step_") and anywhere.exists(folder.with_name(output_folder.LOCK_FILE)):
            locks.enter_context(output_folder.locked(folder.parent, disks=disks))
        locks.enter_context(output_folder.locked(folder, disks=disks))
        return locks.pop_all()


def _saved_at(folder: Path) -> int | None:
    file = folder / record.FILE
    return file.stat().st_mtime_ns if file.exists() else None
