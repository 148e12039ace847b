"""The folder that a job saves into, `trainer.default_local_dir`."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import SETTLED
from verl_compat.checkpoints import anywhere, overwriting
from verl_compat.checkpoints.overwriting import LATEST_FILE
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
_TRAINER_FOLDERS = ("default_local_dir", "resume_from_path", "rollout_data_dir", "validation_data_dir")
_FOLDERS = (
    *(f"trainer.{key}" for key in _TRAINER_FOLDERS),
    *(f"actor_rollout_ref.rollout.{key}" for key in ("skip_dump_dir", "skip.dump_dir")),
    *(f"skip.{section}.dump_dir" for section in ("rollout", "async_rollout", "rollout_tq")),
    "global_profiler.save_path",
    *(f"actor_rollout_ref.{role}.profiler.save_path" for role in ("actor", "ref", "rollout")),
    "critic.profiler.save_path",
)
# torch.save hides the system's error behind the last two.
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|unexpected pos|file write failed")
#: Each lock that this process holds: its descriptor, and the process for which it is held.
_held: dict[Path, tuple[int, str]] = {}
#: Containers can have the same host name and pid.
_PROCESS = uuid.uuid4().hex[:8]


class DiskFull(VerlCompatError, OSError):
    """A checkpoint could not be written."""


def settle(config: DictConfig) -> None:
    """Make each relative folder of the job mean one place."""
    from omegaconf import OmegaConf

    for key in _FOLDERS:
        path = OmegaConf.select(config, key)
        if path and isinstance(path, str) and "://" not in path and not os.path.isabs(path):
            # verl takes ~ for a folder's name, and may have saved there.
            OmegaConf.update(config, key, os.path.abspath(path if os.path.exists(path) else os.path.expanduser(path)))
    trainer = config.trainer
    if trainer.get("resume_mode") == "auto" and os.path.isfile(Path(trainer.default_local_dir, LATEST_FILE)):
        OmegaConf.update(config, _RESUMED, trainer.default_local_dir, force_add=True)


def refuse_remote(name: str, path: object) -> None:
    # A `Path` has lost the second slash.
    if re.match(r"[a-z][a-z0-9+]+:/", str(path)):
        raise ConfigError(
            f"{name} is {path}, and verl would take that for a local folder. Give a folder of the nodes, which may be "
            "a mount of that storage."
        )


def refuse_remote_folders(config: DictConfig) -> None:
    trainer = config.trainer
    for key in _TRAINER_FOLDERS:
        refuse_remote(f"trainer.{key}", trainer.get(key))
    if trainer.get("default_hdfs_dir") is not None and (trainer.save_freq > 0 or trainer.resume_mode != "disable"):
        raise ConfigError(
            f"trainer.default_hdfs_dir is {trainer.default_hdfs_dir}. verl cannot resume from there: FSDP uploads "
            "nothing, and Megatron only a part of the checkpoint. Set it to null, and copy the checkpoints from "
            "trainer.default_local_dir, or make that a mount of the storage."
        )


def recover(config: DictConfig) -> None:
    """Clear up after a job that was killed while it saved."""
    trainer = config.trainer
    resumed = [Path(trainer.resume_from_path).parent] if trainer.get("resume_from_path") else []
    for root in (Path(trainer.default_local_dir), *resumed):
        # The folder may be a live job's, or one that this user can only read.
        with suppress(ConfigError, OSError):
            for path in [root / NEXT_FILE, *overwriting.set_aside_under(root)]:
                # There, since this process may have no disk with that path.
                anywhere.read(path, lambda _, root=root: _lock_and_recover(root))  # type: ignore[misc]


@contextmanager
def held(config: DictConfig) -> Iterator[None]:
    """Keep a second job out of the folder. This runs in the process that saves."""
    from omegaconf import OmegaConf

    trainer, root = config.trainer, Path(config.trainer.default_local_dir)
    was_found = OmegaConf.select(config, _RESUMED) == trainer.default_local_dir
    if was_found and trainer.resume_mode == "auto" and not anywhere.exists(root / LATEST_FILE):
        raise ConfigError(
            f"The driver has a checkpoint in {root}, but the cluster does not see it, and would start from step 0. "
            "Copy that folder to the nodes, or put it on a disk that they share."
        )
    if trainer.save_freq <= 0 or trainer.get("val_only"):
        yield
        return
    with locked(root):
        _recover(root)
        yield


@contextmanager
def locked(folder: Path, seconds: float | None = None, disks: overwriting.Disks | None = None) -> Iterator[None]:
    """Take the lock on one disk, this process's or the first of `disks`, and see that no other disk has it taken.

    The system takes the lock away when its process ends, however it does.
    """
    run, me = (disks or overwriting.Disks()).first, f"pid {os.getpid()} on {socket.gethostname()}, {_PROCESS}"
    deadline = time.monotonic() + (WAIT_SECONDS if seconds is None else seconds)

    def wait_for(holder: str | None) -> bool:
        if holder in (None, me):
            return False
        if time.monotonic() >= deadline:
            raise ConfigError(
                f"Another job ({holder}) is saving into {folder}, and the two would overwrite each other's "
                "checkpoints. End that job, or give this one another folder (trainer.default_local_dir)."
            )
        time.sleep(0.1)
        return True

    with naming_full_disk(folder):
        while wait_for(holder := run(_try_lock, folder, me)):
            pass
    if holder == me:
        yield
        return
    has_ended = False
    try:
        while any(map(wait_for, set(anywhere.each(_holder, folder)))):
            pass
        yield
        has_ended = True
    finally:
        run(_unlock, folder, wait=has_ended)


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


def _lock_and_recover(root: Path) -> None:
    with locked(root, seconds=0):
        _recover(root)


def _recover(root: Path) -> None:
    """A decision for the new checkpoint waits for the workers, since some of their nodes may not be there yet."""
    if anywhere.exists(root / NEXT_FILE):
        anywhere.in_turn(name_latest, root)
    for folder in filter(overwriting.is_undecided, overwriting.set_aside_under(root)):
        anywhere.in_turn(overwriting.keep_old, folder)


def _try_lock(folder: Path, me: str, *, again: bool = True) -> str | None:
    """Returns who holds the lock, if it was taken already."""
    if (file := folder.resolve() / LOCK_FILE) in _held:
        return _held[file][1]
    folder.mkdir(parents=True, exist_ok=True)
    is_anothers = file.exists() and not os.access(file, os.W_OK)
    descriptor = os.open(file, (os.O_RDONLY if is_anothers else os.O_RDWR) | os.O_CREAT, 0o666)
    if _is_taken(descriptor, fcntl.LOCK_EX):
        with open(descriptor, errors="replace") as text:
            return text.read() or "unknown process"
    if again and not (file.exists() and os.path.samestat(os.fstat(descriptor), file.stat())):
        # The last holder has removed the file since it was opened.
        os.close(descriptor)
        return _try_lock(folder, me, again=False)
    if is_anothers and again:
        # It names a job that is dead, and the other nodes must find our name in it.
        with suppress(OSError):
            file.unlink()
        os.close(descriptor)
        return _try_lock(folder, me, again=False)
    _held[file] = descriptor, me
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, me.encode())
        os.fsync(descriptor)
    return None


def _unlock(folder: Path) -> None:
    # A forked process holds no lock.
    if lock := _held.pop(file := folder.resolve() / LOCK_FILE, None):
        with suppress(OSError):
            file.unlink()
        os.close(lock[0])


def _holder(folder: Path) -> str | None:
    if (file := folder.resolve() / LOCK_FILE) in _held:
        return _held[file][1]
    with suppress(OSError), file.open(errors="replace") as text:
        # On a full disk our own lock has no name.
        return (text.read() or None) if _is_taken(text.fileno(), fcntl.LOCK_SH) else None
    return None


def _is_taken(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is that of a file system without locks.
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False


def _forget_locks() -> None:
    """The processes of a data loader are forked, and may outlive the job."""
    while _held:
        os.close(_held.popitem()[1][0])


os.register_at_fork(after_in_child=_forget_locks)
