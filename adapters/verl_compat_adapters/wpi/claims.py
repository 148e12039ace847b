"""Files that name a worker's claims, so that others can release them when the worker is gone.

A driver's claims never expire, and it cannot list them. So each worker writes its own into a file beside the
driver's sockets, which every job on the node shares, and keeps that file locked. The lock ends with the worker.
"""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from . import names

# The file's first byte. The rest is a JSON list of claims.
_AT_REST, _IN_TRANSFER = b"0", b"1"
# A forked child shares the locks, and would keep them after the worker's death.
_open_files: set[BinaryIO] = set()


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


def _close_in_child() -> None:
    while _open_files:
        _open_files.pop().close()


os.register_at_fork(after_in_child=_close_in_child)
