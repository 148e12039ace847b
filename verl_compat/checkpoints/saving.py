"""Keeps every checkpoint whole, whenever a trainer's save is cut off."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.checkpoints import output_folder, overwriting, record, resuming, saved_models
from verl_compat.cluster.watch import Watch
from verl_compat.errors import ConfigError
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.installed.protocols import Original, VerlTrainer, WorkerGroup


Uninterrupted = Callable[[], AbstractContextManager[None]]

_LIMITS = {"actor": "max_actor_ckpt_to_keep", "critic": "max_critic_ckpt_to_keep"}
_OLD_LIMIT = "remove_previous_ckpt_in_save"
_OUR_FILES = (record.FILE, resuming.STEP_FILE, resuming.RESTART_FILE)


@dataclass
class _Job:
    trainer: VerlTrainer
    uninterrupted: Uninterrupted
    #: The settled config.
    config: DictConfig
    saved: list[Path] = field(default_factory=list)
    is_saving: bool = False

    @property
    def groups(self) -> list[WorkerGroup]:
        return [group for name, group in vars(self.trainer).items() if name.endswith("_wg")]


@contextmanager
def save(config: DictConfig, watching: Watch) -> Iterator[Callable[[VerlTrainer], None]]:
    """Holds the output folder. Give the trainer to the result, and each of its saves leaves a whole checkpoint."""
    with output_folder.held(config):
        yield lambda trainer: guard(trainer, watching.uninterrupted, config)


def guard(trainer: VerlTrainer, uninterrupted: Uninterrupted, config: DictConfig | None = None) -> None:
    """For any trainer with a `_save_checkpoint`. This changes its classes, so the process must be the job's own.

    `config` is the settled config that the checkpoints record, if that is not the trainer's.
    """
    job = _Job(trainer, uninterrupted, trainer.config if config is None else config)
    for owner in type(trainer).__mro__:
        # Our own classes only decide whether to save, and when.
        if "_save_checkpoint" in vars(owner) and not owner.__module__.startswith("verl_compat."):
            save_whole.on(owner, job)
    # The second is the fully async trainer's.
    for name in ("_load_checkpoint", "load_checkpoint"):
        if hasattr(trainer, name):
            recover_first.on(trainer, job, name=name)


@patch("verl.trainer.ppo.ray_trainer:RayPPOTrainer._save_checkpoint")
def save_whole(job: _Job, save: Original, *args: object, **options: object) -> object:
    """verl writes over an earlier checkpoint in place, and may remove the last one before the next is whole."""
    if job.is_saving:
        return save(*args, **options)
    trainer, section = job.trainer, job.trainer.config.trainer
    number = getattr(trainer, "current_param_version", trainer.global_steps)
    folder = Path(section.default_local_dir, f"global_step_{number}").absolute()
    job.is_saving = True
    try:
        with job.uninterrupted(), output_folder.locked(folder.parent), output_folder.naming_full_disk(folder):
            disks = overwriting.Disks(job.groups)
            with _replacing(folder, disks), _noting_next(folder, number), _keeping_two(section) as single:
                record.write(folder, job.config)
                if hasattr(trainer, "current_param_version"):
                    (folder / resuming.STEP_FILE).write_text(str(trainer.global_steps))
                result = save(*args, **options)
                disks.each(saved_models.make_portable, folder)
            # A save that goes on in the background is not the latest yet.
            if _is_latest(folder):
                disks.each(_remove_all, [earlier / role for earlier in set(job.saved) - {folder} for role in single])
                job.saved.clear()
            job.saved.append(folder)
            return result
    finally:
        job.is_saving = False


@patch("verl.trainer.ppo.ray_trainer:RayPPOTrainer._load_checkpoint")
def recover_first(job: _Job, load: Original, *args: object, **options: object) -> object:
    """A save that was cut off must be ended on the disk of each node, and only the workers reach those."""
    folder = None
    # A project's own method may name its checkpoints in another way.
    with suppress(ConfigError):
        folder = resuming.checkpoint(job.config)
    if folder:
        disks = overwriting.Disks(job.groups)
        if any(disks.each(overwriting.has_leftovers, folder)):
            with output_folder.locked(folder.parent):
                overwriting.recover(folder, disks)
    return load(*args, **options)


@contextmanager
def _replacing(folder: Path, disks: overwriting.Disks) -> Iterator[None]:
    overwriting.recover(folder, disks)
    if overwrites := any(disks.each(overwriting.has_roles, folder)) or (folder / overwriting.DATA_FILE).exists():
        disks.each(overwriting.set_aside, folder, _OUR_FILES)
    try:
        yield
    except BaseException:
        # Otherwise the next start puts the old parts back.
        if overwrites and disks.are_at_rest():
            overwriting.recover_here(folder)
        raise
    if not any(disks.each(overwriting.has_roles, folder)):
        # A project's own method has not saved, or has saved elsewhere.
        (folder / record.FILE).unlink(missing_ok=True)
        disks.each(overwriting.keep_old, folder)
        with suppress(OSError):
            folder.rmdir()
    elif overwrites:
        disks.await_background_saves()
        overwriting.keep_new(folder, disks)


@contextmanager
def _noting_next(folder: Path, number: int) -> Iterator[None]:
    """verl names the latest checkpoint last of all, and empties that file before it writes the number."""
    note = folder.with_name(output_folder.NEXT_FILE)
    note.write_text(str(number))
    try:
        yield
    except BaseException:
        output_folder.name_latest(folder.parent)
        raise
    note.unlink(missing_ok=True)


@contextmanager
def _keeping_two(trainer: DictConfig) -> Iterator[list[str]]:
    """With a limit of one, verl removes the latest checkpoint before the next is whole. Yields the roles with it."""
    before = {key: trainer[key] for key in (*_LIMITS.values(), _OLD_LIMIT) if key in trainer}
    single = [role for role, key in _LIMITS.items() if before.get(key) == 1 or before.get(_OLD_LIMIT)]
    during = {_LIMITS[role]: 2 for role in single} | {_OLD_LIMIT: False}
    trainer.update({key: value for key, value in during.items() if key in before})
    try:
        yield single
    finally:
        trainer.update(before)


def _is_latest(folder: Path) -> bool:
    with suppress(ConfigError):
        return resuming.latest(folder.parent) == folder
    return False


def _remove_all(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
