"""The config keys that a project's own code reads, by the look of its text."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from verl_compat.catalog import config_keys
from verl_compat.catalog.source import decode
from verl_compat.check.files import files_under, read_text
from verl_compat.check.findings import UnreadableError
from verl_compat.check.project import Project, once_per_project
from verl_compat.config.moves import spellings
from verl_compat.config.tree import lineage

_STEP = r"""\s*\.get\(\s*["'](\w+)["'](?:[^()\n]*\))?|\[["'](\w+)["']\]|\.(\w+)\b(?!\()"""
_CHAIN = re.compile(rf"(?:config|cfg|conf)\b((?:{_STEP})+)")
_SELECTED = re.compile(r"""(?:select|getattr)\([^,()]*(?:config|cfg|conf)\b[^,()]*, *["']([\w.]+)["']""")
_MOST_FILES = 2000  # a script may lie in a home folder


def keys_read(code: str) -> set[str]:
    """Each may start at the top of the config, or at a section that the code was handed."""
    chains = (re.findall(_STEP, match[1]) for match in _CHAIN.finditer(code))
    return {".".join(map("".join, chain)) for chain in chains} | set(_SELECTED.findall(code))


def keys_read_under(folder: Path) -> set[str]:
    """Those of the code in ``folder``, or in the package that it is a part of."""
    while (folder / "__init__.py").exists() and (folder.parent / "__init__.py").exists():
        folder = folder.parent
    keys: set[str] = set()
    for file in islice((file for file in files_under(folder, []) if file.suffix == ".py"), _MOST_FILES):
        with suppress(UnreadableError):
            keys |= keys_read(read_text(file))
    return keys


def project_reads(project: Project, key: str, program: Path | None = None) -> bool:
    """Whether the project's code reads this key of the config. The code beside ``program`` counts too."""
    return is_read(key, _keys_of(project)) or bool(program and is_read(key, _keys_by_folder(project)(program.parent)))


@once_per_project
def _keys_of(project: Project) -> set[str]:
    return keys_read(decode(b"\n".join(project.files("python").values())))


@once_per_project
def _keys_by_folder(project: Project) -> Callable[[Path], set[str]]:
    return cache(keys_read_under)


def is_read(key: str, keys: Collection[str]) -> bool:
    """Whether ``keys`` has this one, or a section around it that is the project's own or moves as a whole."""
    for name in (name for name in lineage(key) if name == key or spellings(name) or name not in config_keys.sections()):
        parts = name.split(".")
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        # A short word such as `path` or `enable` says nothing by itself.
        if any(end in keys and (end == name or "." in end or (name == key and "_" in end)) for end in ends):
            return True
    return False
