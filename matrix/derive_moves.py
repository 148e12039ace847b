"""Finds the plain moves between releases: the same code under the same name, in another module."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise

from verl_compat.catalog.api import Api
from verl_compat.catalog.source import SourceTree


def dump(trees: Mapping[str, SourceTree]) -> str:
    """The text of ``data/moves.txt``: a release, the old path and the new path on each line."""
    return "".join(
        f"{newer} {old} {new}\n" for older, newer in pairwise(trees) for old, new in _moves(trees[older], trees[newer])
    )


def _moves(older: SourceTree, newer: SourceTree) -> Iterator[tuple[str, str]]:
    before, after = _defined(older), _defined(newer)
    arrivals = defaultdict(list)
    for path in after - before:
        arrivals[path.partition(":")[2]].append(path)
    for path in sorted(before - after):
        if re_export := Api(newer).find(path):
            homes = [re_export.path] if re_export.path in after else []
        else:
            homes = [new for new in arrivals[path.partition(":")[2]] if _code(newer, new) == _code(older, path)]
        if len(homes) == 1:
            yield path, homes[0]


def _defined(tree: SourceTree) -> set[str]:
    return {
        f"{module}:{name}"
        for module in tree.modules()
        for name, spec in tree.names(module).items()
        if spec.endswith(")") and "." not in name and not name.startswith("_")
    }


def _code(tree: SourceTree, path: str) -> str:
    """A definition without its docstrings."""
    module, _, name = path.partition(":")
    definition = tree.definitions(module)[name]
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.dump(definition)
