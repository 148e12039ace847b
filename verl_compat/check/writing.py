"""Puts the fixed files in the old ones' places: all of them, or none."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from verl_compat.check.files import is_not_source
from verl_compat.check.findings import Source
from verl_compat.check.rewriting import encoded, rewritten


class WriteError(Exception):
    def __init__(self, source: Source, cause: str) -> None:
        super().__init__(cause)
        self.source = source


def why_not_ours(source: Source, named: Iterable[Path]) -> str | None:
    """A link may lead out of the ``named`` paths, or to a file that a search of them passes over."""
    real, roots = Path(os.path.realpath(source.path)), {Path(os.path.realpath(path)) for path in named}
    for place in (real, *real.parents):
        if place in roots:
            return None
        if place != real and is_not_source(place):
            return "it belongs to an environment or to the record of a run"
    return "it is a link to a file outside the given paths"


def why_not_writable(source: Source) -> str | None:
    path = Path(os.path.realpath(source.path))
    try:
        status = path.stat()
    except OSError as error:
        return error.strerror
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        return "it is read-only"
    return "it has other hard links, which would keep the old text" if status.st_nlink > 1 else None


def write_all(sources: Sequence[Source]) -> None:
    """Raises WriteError with every file as it was. A symbolic link stays a link."""
    staged: list[Path] = []
    replaced: list[Source] = []
    with _signals_put_off():
        try:
            for source in sources:
                if source.path.read_bytes() != encoded(source, source.text):
                    raise OSError("it changed while it was being checked")
                staged.append(_stage(source, rewritten(source)))
            for source, temporary in zip(sources, staged, strict=True):
                os.replace(temporary, os.path.realpath(source.path))
                replaced.append(source)
        except OSError as error:
            for done in replaced:
                os.replace(_stage(done, done.text), os.path.realpath(done.path))
            raise WriteError(source, error.strerror or str(error)) from error
        finally:
            for temporary in staged:
                temporary.unlink(missing_ok=True)


def _stage(source: Source, text: str) -> Path:
    """A file beside the real one, with ``text`` and with its owner, mode and extended attributes."""
    path = Path(os.path.realpath(source.path))
    status = path.stat()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".verl-compat-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(encoded(source, text))
            file.flush()
            os.fsync(descriptor)
        # Only root can give a file away. This comes before the mode, since it clears the setuid and setgid bits.
        for owner in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
            with suppress(PermissionError):
                os.chown(temporary, *owner)
        shutil.copystat(path, temporary)
        os.utime(temporary)
    except OSError:
        os.unlink(temporary)
        raise
    return Path(temporary)


@contextmanager
def _signals_put_off() -> Iterator[None]:
    """A signal that would end the process takes effect after the block."""
    caught: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handlers = {number: signal.signal(number, lambda number, frame: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in caught:
            signal.raise_signal(number)
