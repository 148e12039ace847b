"""Gives an export its name only when it is whole, and never at the cost of other files."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from verl_compat.checkpoints.overwriting import remove
from verl_compat.errors import ConfigError
from verl_compat.exporting.weights import read_json, write_json

#: Lists the files that an export wrote, so that the next one may replace them.
_LIST = ".verl_compat_export.json"
_DRAFT = ".verl_compat_draft"
#: No loader takes a folder without these, so they go first and come last.
_CONFIGS = ("config.json", "adapter_config.json")


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files `folder` gets if the block ends well."""
    _own_files(folder)
    # A folder that exists may be a mount point or a working directory, so it stays.
    draft = folder / _DRAFT if folder.is_dir() else folder.with_name(f".{folder.name}{_DRAFT}")
    with _claimed(draft, folder):
        yield draft
        write_json(draft / _LIST, {file.name: _mark(file) for file in draft.iterdir()})
        earlier = _own_files(folder)
        if not folder.exists():
            draft.rename(folder)
            return
        for file in sorted(earlier, key=lambda file: file.name not in _CONFIGS):
            remove(file)
        for file in sorted(draft.iterdir(), key=lambda file: (file.name != _LIST, file.name in _CONFIGS)):
            file.replace(folder / file.name)


def _own_files(folder: Path) -> list[Path]:
    """Those of an earlier export. Refuses a folder that has any other, or a changed one."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Give a new or empty folder.")
    listed = read_json(folder / _LIST) if (folder / _LIST).is_file() else {}
    files = [file for file in folder.iterdir() if file.name not in (_LIST, _DRAFT)]
    if others := sorted(file.name for file in files if listed.get(file.name) != _mark(file)):
        raise ConfigError(
            f"{folder} has {others[0]}, which no export wrote or which has changed since. Give a new or empty folder."
        )
    return files


def _mark(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


@contextmanager
def _claimed(draft: Path, folder: Path) -> Iterator[None]:
    """Takes over what a killed export has left, but not the draft of a running one."""
    draft.mkdir(parents=True, exist_ok=True)
    handle = os.open(draft, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder.
        with suppress(OSError):
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"Another export is writing {folder}. Wait for it, or give another folder.") from None
        try:
            for file in list(draft.iterdir()):
                remove(file)
            yield
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    finally:
        os.close(handle)
