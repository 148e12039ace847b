"""Releases a worker's claims on buffers when the worker lets go of them, or dies.

A driver's claims never expire, and it cannot list them. So each worker writes its own into a file beside the
driver's sockets, which every job on the node shares, and keeps that file locked. The lock ends with the worker.

verl never shuts an engine down, and Ray ends a worker without running its exit handlers. So this module also runs
as a process beside each worker, the janitor, which waits for that lock.
"""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from verl_compat._detached import start_detached

from . import names
from .client import DriverClient
from .settings import Settings

# The file's first byte. The rest is a JSON list of claims.
_AT_REST, _IN_TRANSFER = b"0", b"1"
# A forked child shares the locks, and would keep them after the worker's death.
_open_files: set[BinaryIO] = set()
# The pipe to this process's janitor.
_orders: int | None = None
_writing = threading.Lock()


class ClaimFile:
    """A locked file. Closing it without ``release`` leaves the claims to whoever locks it next."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        _open_files.add(file)

    @classmethod
    def create(cls, folder: Path, claims: Sequence[str]) -> ClaimFile:
        descriptor, draft = tempfile.mkstemp(dir=folder)
        made = cls(folder / f"{secrets.token_hex(8)}{names.CLAIM_SUFFIX}", os.fdopen(descriptor, "r+b", buffering=0))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder != Path(tempfile.gettempdir()):  # where no other job looks
                os.fchmod(descriptor, 0o644)  # the next job may run as another user
            os.write(descriptor, _AT_REST + json.dumps(list(claims)).encode())
            os.rename(draft, made.path)  # only now, or it would look abandoned
        except OSError:
            made.close()
            os.unlink(draft)
            raise
        return made

    @classmethod
    def take_over(cls, path: Path, *, wait: bool) -> ClaimFile | None:
        """None if the file is gone, or still has its owner."""
        try:
            found = cls(path, path.open("rb", buffering=0))
        except OSError:
            return None
        with suppress(OSError):
            fcntl.flock(found._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if path.exists():
                return found
        found.close()
        return None

    @property
    def in_transfer(self) -> bool:
        """Whether a driver may have been sending from the buffers, or into them, when the owner let go."""
        return os.pread(self._file.fileno(), 1, 0) == _IN_TRANSFER

    @in_transfer.setter
    def in_transfer(self, value: bool) -> None:
        os.pwrite(self._file.fileno(), _IN_TRANSFER if value else _AT_REST, 0)

    def release(self, unstage: Callable[[str], None]) -> None:
        """If ``unstage`` raises, the file stays for the next job."""
        try:
            for claim in self._claims():
                unstage(claim)
            with suppress(OSError):
                self.path.unlink()
        finally:
            self.close()

    def close(self) -> None:
        _open_files.discard(self._file)
        self._file.close()

    def _claims(self) -> list[str]:
        with suppress(ValueError, TypeError):
            return [str(claim) for claim in json.loads(os.pread(self._file.fileno(), 1 << 16, 1))]
        return []


def abandoned(folder: Path) -> Iterator[ClaimFile]:
    for path in folder.glob(f"*{names.CLAIM_SUFFIX}"):
        if found := ClaimFile.take_over(path, wait=False):
            yield found


def hand_to_janitor(path: Path, settings: Settings, endpoint: str) -> None:
    """Has this process's janitor release the claims in a file, once the file is no longer locked."""
    global _orders
    line = json.dumps([str(path), asdict(settings), endpoint, settings.settle_seconds]).encode() + b"\n"
    with _writing:
        if _orders is not None:
            with suppress(BrokenPipeError):
                os.write(_orders, line)
                return
            os.close(_orders)
        theirs, _orders = os.pipe()
        try:
            start_detached(__name__, stdin=theirs)
            os.write(_orders, line)
        finally:
            os.close(theirs)


def _clear_up(path: str, settings: dict[str, object], endpoint: str, settle_seconds: float) -> None:
    if claims := ClaimFile.take_over(Path(path), wait=True):
        if claims.in_transfer:
            # The protocol has no way to ask whether a transfer has ended.
            time.sleep(settle_seconds)
        driver = DriverClient(Settings(**settings), endpoint)  # type: ignore[arg-type]
        try:
            claims.release(driver.unstage)
        finally:
            driver.close()


def _close_in_child() -> None:
    global _orders, _writing
    while _open_files:
        _open_files.pop().close()
    if _orders is not None:
        os.close(_orders)
    _orders, _writing = None, threading.Lock()


os.register_at_fork(after_in_child=_close_in_child)

if __name__ == "__main__":
    # The janitor. Its input ends with the worker, and this process with its last thread.
    for order in sys.stdin:
        threading.Thread(target=_clear_up, args=json.loads(order)).start()
