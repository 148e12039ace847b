"""The project's own Python files that a program may import, found without running it."""

from __future__ import annotations

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_NOT_THE_PROJECTS = ("verl", "verl_compat", "verl_compat_adapters")
_CLASS_IN_YAML = re.compile(r"""^[^#\n]*\b(?:_target_|class_name)["']?: *["']?([\w.]+)""", re.MULTILINE)


@dataclass
class ProgramFiles:
    trees: dict[Path, ast.Module] = field(default_factory=dict)
    #: The dotted names of all that they import, from anywhere.
    imports: set[str] = field(default_factory=set)

    def imports_any(self, *prefixes: str) -> bool:
        return any(f"{name}.".startswith(tuple(f"{prefix}." for prefix in prefixes)) for name in self.imports)


def reachable(entries: Iterable[Path], package: str = "") -> ProgramFiles:
    """Among the installed packages only `package`, the program's own, counts as the project."""
    roots, own_roots = [Path(entry).resolve() for entry in sys.path], _own_roots()
    found, waiting = ProgramFiles(), [entry.resolve() for entry in entries]
    while waiting:
        if (file := waiting.pop()) in found.trees:
            continue
        # Python itself reports a file that it cannot read, if the program does import it.
        with suppress(OSError, SyntaxError, ValueError, RecursionError):
            found.trees[file] = tree = ast.parse(file.read_bytes())
            for level, name in _imported(tree):
                top = name.partition(".")[0]
                if level:
                    waiting += _files_of(name, file.parents[:level][-1:])
                    continue
                found.imports.add(name)
                if top not in _NOT_THE_PROJECTS:
                    waiting += _files_of(name, roots if top == package else own_roots)
    return found


def plugged_in(values: Iterable[object]) -> Iterator[Path]:
    """The files that verl loads for these settings: by their path, or by a class in a YAML file of tools or loops."""
    for path in (Path(value) for value in values if isinstance(value, str) and os.path.isfile(value)):
        if path.suffix == ".py":
            yield path
        elif path.suffix in (".yaml", ".yml"):
            for name in _CLASS_IN_YAML.findall(path.read_text("utf-8-sig", "replace")):
                if name.partition(".")[0] not in _NOT_THE_PROJECTS:
                    yield from _files_of(name, _own_roots())


def _own_roots() -> list[Path]:
    installed = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
    return [root for entry in sys.path if not any(map((root := Path(entry).resolve()).is_relative_to, installed))]


def _imported(tree: ast.Module) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def _files_of(name: str, roots: Iterable[Path]) -> list[Path]:
    """The module and the packages around it. The last part of `name` may be no module."""
    parts = name.split(".")
    for root in roots:
        stems = [root.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
        if files := [
            f for stem in stems for f in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if f.is_file()
        ]:
            return files
    return []
