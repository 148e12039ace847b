"""Looks at installed packages without importing them, since an engine's import may need a GPU."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from verl_compat.catalog.source import parse

_MAKES_NAMES = re.compile(rb"^def __getattr__\b|\bimport \*|sys\.modules\[|globals\(\)|__path__", re.MULTILINE)


def version_of(package: str) -> Version | None:
    """None if it is not installed, or if its metadata is damaged."""
    try:
        return Version(metadata.version(package) or "")
    except (metadata.PackageNotFoundError, InvalidVersion, KeyError):
        return None


def is_outside(bound: Requirement) -> bool:
    """Whether the package is installed at a version outside ``bound``. A nightly counts as its release."""
    version = version_of(bound.name)
    return version is not None and not bound.specifier.contains(version.base_version)


def requirements_of(package: str) -> Iterator[Requirement]:
    """What an installed package always asks for on this machine."""
    for text in metadata.requires(package) or ():
        with suppress(InvalidRequirement):
            needed = Requirement(text)
            if needed.marker is None or needed.marker.evaluate({"extra": ""}):
                yield needed


def lacks(dotted: str) -> bool:
    """Whether an import of this module or name certainly fails, although its package is there."""
    top, *parts = dotted.split(".")
    spec = find_spec(top)
    folders = [Path(folder) for folder in (spec.submodule_search_locations or ())] if spec else []
    files = [folder / "__init__.py" for folder in folders]
    for part in parts:
        inside = [folder / part for folder in folders if (folder / part).is_dir()]
        modules = [file for folder in folders for end in all_suffixes() if (file := folder / (part + end)).is_file()]
        if not inside and not modules:
            return bool(files) and not any(_may_give(file, part) for file in files if file.is_file())
        folders, files = inside, modules or [folder / "__init__.py" for folder in inside]
    return False


def _may_give(file: Path, name: str) -> bool:
    try:
        data = file.read_bytes()
        if file.suffix != ".py" or _MAKES_NAMES.search(data):
            return True
        return name.encode() in data and name in _bound(parse(data))
    except (OSError, SyntaxError, ValueError):
        return True


def _bound(scope: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.expr) or isinstance(node, ast.Tuple):
            yield from _bound(node)
