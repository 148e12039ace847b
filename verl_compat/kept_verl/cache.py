"""The user's own folder for what a kept job writes: fetched releases, and compiled Python files."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from verl_compat.errors import UnavailableError
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original

_UNFINISHED = ".unfinished-"
_ABANDONED_SECONDS = 24 * 3600


def root() -> Path:
    """Code is loaded from it, so nobody else may own it or write there. A container's home is often read-only."""
    given = os.environ.get("XDG_CACHE_HOME", "")
    caches = Path(given if os.path.isabs(given) else os.path.expanduser("~/.cache"))
    for folder in (caches / "verl_compat", Path(tempfile.gettempdir(), f"verl_compat_cache_{os.getuid()}")):
        with suppress(OSError):
            if folder.is_absolute():
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if folder.lstat().st_uid == (status := folder.stat()).st_uid == os.getuid():
                    if status.st_mode & 0o777 != 0o700:
                        folder.chmod(0o700)
                    if os.access(folder, os.W_OK):
                        return folder
    raise UnavailableError(f"Cannot make a private cache in {caches}. Set XDG_CACHE_HOME to a folder of your own.")


def filled(name: str, fill: Callable[[Path], None]) -> Path:
    """The folder `name`, which is whole or absent. It takes no lock, since many network disks have none."""
    folder = root() / name
    if folder.is_dir():
        return folder
    for left in folder.parent.glob(f"{_UNFINISHED}*"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=folder.parent) as unfinished:
        fill(new := Path(unfinished, name))
        try:
            new.rename(folder)
        except OSError:
            # Unless another job was faster.
            if not folder.is_dir():
                raise
    return folder


def take_bytecode() -> None:
    """From now on Python reads each `__pycache__` as before, and writes to the cache in its place.

    PYTHONPYCACHEPREFIX would also hide what pip has compiled, such as all of torch.
    """
    folder = str(root() / "bytecode")
    write_bytecode.apply(folder)
    read_bytecode.apply(folder)


@patch("importlib.machinery:SourceFileLoader.set_data")
def write_bytecode(folder: str, write: Original, path: str, *args: object, **options: object) -> None:
    """A kept job leaves no `__pycache__` in the project, the kept verl or site-packages."""
    write(_in_cache(folder, path), *args, **options)


@patch("importlib.machinery:SourceFileLoader.get_data")
def read_bytecode(folder: str, read: Original, path: str) -> object:
    """What a kept job has compiled lies in the user's cache. Python still compares it with the source."""
    cached = _in_cache(folder, path)
    return read(cached if cached is not path and os.path.exists(cached) else path)


def _in_cache(folder: str, path: str) -> str:
    return folder + os.path.abspath(path) if os.path.basename(os.path.dirname(path)) == "__pycache__" else path
