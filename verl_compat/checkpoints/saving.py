"""Keeps every checkpoint whole, whenever a trainer's save is cut off."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.checkpoints import anywhere, output_folder, overwriting, record, resuming, saved_models
from verl_compat.cluster.watch import Watch, save_seconds
from verl_compat.errors import ConfigError
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.installed.protocols import Original, VerlTrainer, WorkerGroup


Uninterrupted = Callable[[], AbstractContextManager[None]]

_LIMITS = {"actor": "max_actor_ckpt_to_keep", "critic": "max_critic_ckpt_to_keep"}
_OLD_LIMIT = "remove_previous_ckpt_in_save"


@dataclass
class _Job:
    trainer: VerlTrainer
    uninterrupted: Uninterrupted
    #: The settled config.
    config: DictConfig
    #: The names of the checkpoints that some disk had when the job began.
    earlier: set[str]
    saved: list[Path] = field(default_factory=list)
    is_saving: bool = False

    @property
    def groups(self) -> list[WorkerGroup]:
        return [group for name, group in vars(self.trainer).items() if name.endswith("_wg")]


@contextmanager
def save(config: DictConfig, watching: Watch) -> Iterator[Callable[[VerlTrainer], None]]:
    """Holds the output folder. Give the trainer to the result, and each of its saves leaves a whole checkpoint."""
    uninterrupted = partial(watching.uninterrupted, save_seconds(config))
    with output_folder.held(config):
        yield lambda trainer: guard(trainer, uninterrupted, config)


def guard(trainer: VerlTrainer, uninterrupted: Uninterrupted, config: DictConfig | None = None) -> None:
    """For any trainer with a `_save_checkpoint`. This changes its classes, so the process must be the job's own.

    `config` is the settled config that the checkpoints record, if that is not the trainer's.
    """
    config = trainer.config if config is None else config
    earlier = {folder.name for folder in anywhere.find(Path(config.trainer.default_local_dir), "global_step_*")}
    job = _Job(trainer, uninterrupted, config, earlier)
    owners = [owner for owner in type(trainer).__mro__ if "_save_checkpoint" in vars(owner)]
    # On top of verl's classes, our own only decide whether to save, and when.
    for owner in [each for each in owners if not each.__module__.startswith("verl_compat.")] or owners[-1:]:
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
            disks.prepare_to_save()
            if folder.name in job.earlier:
                disks.add_holders(folder)
            with _replacing(folder, disks), _noting_next(folder, number), _keeping_two(section) as limits:
                record.write(folder, job.config)
                if hasattr(trainer, "current_param_version"):
                    (folder / resuming.STEP_FILE).write_text(str(trainer.global_steps))
                result = save(*args, **options)
                disks.each(saved_models.make_portable, folder)
            if limits and any(disks.each(overwriting.has_roles, folder)):
                job.saved = [*(earlier for earlier in job.saved if earlier != folder), folder]
                _prune(job.saved, limits, disks)
            return result
    finally:
        job.is_saving = False


@patch("verl.trainer.ppo.ray_trainer:RayPPOTrainer._load_checkpoint")
def recover_first(job: _Job, load: Original, *args: object, **options: object) -> object:
    """verl looks only at the disk of its own process, and its workers read only what their torch has written."""
    folder = None
    # A project's own method may name its checkpoints in another way.
    with suppress(ConfigError):
        folder = resuming.checkpoint(job.config)
    if folder:
        if any(anywhere.each(overwriting.has_leftovers, folder)):
            with output_folder.locked(folder.parent):
                overwriting.recover(folder, anywhere.in_turn)
        resuming.bring_here(job.config)
        overwriting.Disks(job.groups).prepare_to_load()
    return load(*args, **options)


@contextmanager
def _replacing(folder: Path, disks: overwriting.Disks) -> Iterator[None]:
    overwriting.recover(folder, disks.each)
    if overwrites := any(disks.each(overwriting.has_roles, folder)) or (folder / overwriting.DATA_FILE).exists():
        disks.each(overwriting.set_aside, folder, resuming.OUR_FILES)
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
        overwriting.keep_new(folder, disks.each)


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
def _keeping_two(trainer: DictConfig) -> Iterator[dict[str, int]]:
    """With a limit of one, verl removes the latest checkpoint before the next is whole. Yields each role's limit."""
    before = {key: trainer[key] for key in (*_LIMITS.values(), _OLD_LIMIT) if key in trainer}
    asked = {role: 1 if before.get(_OLD_LIMIT) else before.get(key) for role, key in _LIMITS.items()}
    limits = {role: limit for role, limit in asked.items() if isinstance(limit, int) and limit > 0}
    during = {_LIMITS[role]: max(limit, 2) for role, limit in limits.items()} | {_OLD_LIMIT: False}
    trainer.update({key: value for key, value in during.items() if key in before})
    try:
        yield limits
    finally:
        trainer.update(before)


def _prune(saved: list[Path], limits: dict[str, int], disks: overwriting.Disks) -> None:
    """verl prunes only the disk of rank 0. A save that goes on in the background is not the latest yet."""
    _, latest = max(disks.each(_named_latest, saved[-1].parent))
    whole = next((count for count, folder in enumerate(saved, 1) if folder.name == latest), 0)
    disks.each(_remove_all, [folder / role for role, limit in limits.items() for folder in saved[:whole][:-limit]])


def _named_latest(root: Path) -> tuple[int, str]:
    if not (file := root / resuming.LATEST_FILE).is_file():
        return 0, ""
    return file.stat().st_mtime_ns, f"global_step_{file.read_text(errors='replace').strip()}"


def _remove_all(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
