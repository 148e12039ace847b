"""The folder that a job saves into, `trainer.default_local_dir`."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import SETTLED
from verl_compat.checkpoints import overwriting
from verl_compat.checkpoints.resuming import LATEST_FILE
from verl_compat.errors import ConfigError, VerlCompatError

if TYPE_CHECKING:
    from omegaconf import DictConfig

LOCK_FILE = ".verl_compat.lock"
#: Holds the number of the checkpoint that is being saved.
NEXT_FILE = ".next_checkpoint"
#: Ray ends the actors of a killed driver some time after it.
WAIT_SECONDS = 15.0

#: The output folder, if the driver has found a checkpoint to resume there.
_RESUMED = f"{SETTLED}.resumed_folder"
_FOLDERS = (
    *(f"trainer.{key}" for key in ("default_local_dir", "resume_from_path", "rollout_data_dir", "validation_data_dir")),
    *(f"actor_rollout_ref.rollout.{key}" for key in ("skip_dump_dir", "skip.dump_dir")),
    *(f"skip.{section}.dump_dir" for section in ("rollout", "async_rollout", "rollout_tq")),
    "global_profiler.save_path",
    *(f"actor_rollout_ref.{role}.profiler.save_path" for role in ("actor", "ref", "rollout")),
    "critic.profiler.save_path",
)
# torch.save hides the system's error behind the last two.
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|unexpected pos|file write failed")
#: The descriptor of each lock that this process holds.
_held: dict[Path, int] = {}


class DiskFull(VerlCompatError, OSError):
    """A checkpoint could not be written."""


def settle(config: DictConfig) -> None:
    """Make each relative folder of the job mean one place, and clear up after a job that was killed while it saved."""
    from omegaconf import OmegaConf

    for key in _FOLDERS:
        path = OmegaConf.select(config, key)
        if path and isinstance(path, str) and "://" not in path and not os.path.isabs(path):
            # verl takes ~ for a folder's name, and may have saved there.
            OmegaConf.update(config, key, os.path.abspath(path if os.path.exists(path) else os.path.expanduser(path)))
    trainer = config.trainer
    resumed = [Path(trainer.resume_from_path).parent] if trainer.get("resume_from_path") else []
    for root in (Path(trainer.default_local_dir), *resumed):
        # The folder may be a live job's, or one that this user can only read.
        with suppress(ConfigError, OSError):
            if (root / NEXT_FILE).exists() or any(map(overwriting.is_cut_off, root.glob("global_step_*"))):
                with locked(root, seconds=0):
                    _recover(root)
    if _resumes(trainer):
        OmegaConf.update(config, _RESUMED, trainer.default_local_dir, force_add=True)


@contextmanager
def held(config: DictConfig) -> Iterator[None]:
    """Keep a second job out of the folder. This runs in the process that saves."""
    from omegaconf import OmegaConf

    trainer = config.trainer
    was_found = OmegaConf.select(config, _RESUMED) == trainer.default_local_dir
    if was_found and trainer.resume_mode == "auto" and not _resumes(trainer):
        raise ConfigError(
            f"The driver has a checkpoint in {trainer.default_local_dir}, but the trainer runs on "
            f"{socket.gethostname()}, which does not see it, and would start from step 0. Put that folder on a disk "
            "that the nodes share."
        )
    if trainer.save_freq <= 0 or trainer.get("val_only"):
        yield
        return
    with locked(root := Path(trainer.default_local_dir)):
        _recover(root)
        yield


@contextmanager
def locked(folder: Path, seconds: float | None = None) -> Iterator[None]:
    """The system takes the lock away when this process ends, however it does."""
    file = folder.resolve() / LOCK_FILE
    if file in _held:
        yield
        return
    deadline = time.monotonic() + (WAIT_SECONDS if seconds is None else seconds)
    with naming_full_disk(folder):
        folder.mkdir(parents=True, exist_ok=True)
        while holder := _try_lock(file):
            if time.monotonic() >= deadline:
                raise ConfigError(
                    f"Another job ({holder}) is saving into {folder}, and the two would overwrite each other's "
                    "checkpoints. End that job, or give this one another folder (trainer.default_local_dir)."
                )
            time.sleep(0.1)
    try:
        yield
    finally:
        # A forked process holds no lock.
        if (descriptor := _held.pop(file, None)) is not None:
            with suppress(OSError):
                file.unlink()
            os.close(descriptor)


@contextmanager
def naming_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, DiskFull) or not _NO_ROOM.search(str(error)):
            raise
        raise DiskFull(
            f"{folder} could not be written: the disk is full, or a quota is used up, on one of the job's nodes. "
            "Make room there, or save into another folder. A save needs room beside the checkpoint that it replaces."
        ) from error


def name_latest(root: Path) -> None:
    """Do what verl does last in a save, if only that was left. It takes no room on the disk."""
    if not (note := root / NEXT_FILE).is_file():
        return
    if overwriting.is_written(root / f"global_step_{note.read_text()}"):
        note.replace(root / LATEST_FILE)
    else:
        note.unlink()


def _resumes(trainer: DictConfig) -> bool:
    return trainer.get("resume_mode") == "auto" and os.path.isfile(Path(trainer.default_local_dir, LATEST_FILE))


def _recover(root: Path) -> None:
    name_latest(root)
    for folder in root.glob("global_step_*"):
        overwriting.recover_here(folder)


def _try_lock(file: Path, *, again: bool = True) -> str | None:
    """Returns who holds the lock, if it is another process."""
    is_anothers = file.exists() and not os.access(file, os.W_OK)
    descriptor = os.open(file, (os.O_RDONLY if is_anothers else os.O_RDWR) | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is that of a file system without locks.
        if error.errno in (errno.EAGAIN, errno.EACCES):
            with open(descriptor, errors="replace") as text:
                return text.read() or "unknown process"
    if again and not (file.exists() and os.path.samestat(os.fstat(descriptor), file.stat())):
        # The last holder has removed the file since it was opened.
        os.close(descriptor)
        return _try_lock(file, again=False)
    _held[file] = descriptor
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"pid {os.getpid()} on {socket.gethostname()}".encode())
    return None


def _forget_locks() -> None:
    """The processes of a data loader are forked, and may outlive the job."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_forget_locks)
