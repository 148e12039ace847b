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
    code = {release: _code_by_path(tree) for release, tree in trees.items()}
    return "".join(
        f"{newer} {old} {new}\n"
        for older, newer in pairwise(trees)
        for old, new in _moves(code[older], code[newer], Api(trees[newer]))
    )


def _moves(before: dict[str, str], after: dict[str, str], newer: Api) -> Iterator[tuple[str, str]]:
    arrivals = defaultdict(list)
    for path, code in after.items():
        if path not in before:
            arrivals[code].append(path)
    for path, code in before.items():
        if path in after:
            continue
        if re_export := newer.find(path):
            if re_export.path in after:
                yield path, re_export.path
        elif len(arrivals[code]) == 1:
            yield path, arrivals[code][0]


def _code_by_path(tree: SourceTree) -> dict[str, str]:
    return {
        f"{module}:{name}": _without_docstrings(node)
        for module in tree.modules()
        for name, node in tree.definitions(module).items()
        if not name.startswith("_")
    }


def _without_docstrings(definition: ast.AST) -> str:
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.dump(definition)
