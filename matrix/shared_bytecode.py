"""Hands one environment's bytecode to the next, which would spend 20 seconds compiling the same torch again."""

from __future__ import annotations

import importlib.util
import struct
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


class SharedBytecode:
    def __init__(self) -> None:
        #: For each source file, by its path in an environment: the environments that have compiled it.
        self._compiled: defaultdict[Path, set[Path]] = defaultdict(set)

    def offer(self, environment: Path) -> None:
        for file in environment.rglob("__pycache__/*.pyc"):
            source = file.parent.with_name(file.name.partition(".")[0] + ".py")
            self._compiled[source.relative_to(environment)].add(environment)

    def fill(self, environment: Path) -> None:
        """Give bytecode to each file that has none, if an offered environment has the very same file."""
        for source, others in self._compiled.items():
            for other in others:
                with suppress(OSError):
                    if _bytecode(environment / source).exists() or _copy(other / source, environment / source):
                        break


def _copy(compiled: Path, source: Path) -> bool:
    if not (source.samefile(compiled) or source.read_bytes() == compiled.read_bytes()):
        return False
    data, header = _bytecode(compiled).read_bytes(), _header(compiled)
    if not data.startswith(header):
        return False
    target = _bytecode(source)
    target.parent.mkdir(exist_ok=True)
    # Renamed last, since Python cannot load a file that was cut short.
    partial = target.with_suffix(".partial")
    partial.write_bytes(_header(source) + data[len(header) :])
    partial.replace(target)
    return True


def _bytecode(source: Path) -> Path:
    return Path(importlib.util.cache_from_source(str(source)))


def _header(source: Path) -> bytes:
    """What fresh bytecode of `source` starts with (PEP 552)."""
    status = source.stat()
    return importlib.util.MAGIC_NUMBER + struct.pack("<3I", 0, int(status.st_mtime) & 0xFFFFFFFF, status.st_size)
