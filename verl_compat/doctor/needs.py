"""What verl's modules need from other packages, read from their source.

An import stops at its first fault. Reading finds all of them at once, the ones that verl never declared too.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name

from verl_compat.catalog.source import SourceTree


def foreign_imports(tree: SourceTree, modules: Iterable[str]) -> dict[str, str]:
    """Each dotted name outside verl that importing ``modules`` cannot do without, and a module that wants it."""
    wanted_by: dict[str, str] = {}
    queue = list(modules)
    for module in queue:
        for name in (module.rpartition(".")[0], *_unguarded_imports(tree, module)):
            package = name.partition(".")[0]
            if package == "verl":
                queue += [name] if name not in queue and tree.has_module(name) else []
            elif package and package not in sys.stdlib_module_names:
                wanted_by.setdefault(name, module)
    return wanted_by


def _unguarded_imports(tree: SourceTree, module: str) -> Iterator[str]:
    file = tree.file(module)
    if file is None:
        return
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return  # the trial import reports a damaged file
    for node in body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = module if file.name == "__init__.py" else module.rpartition(".")[0]
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (source, *(f"{source}.{alias.name}" for alias in node.names))
