"""The list of patches is whole."""

import ast
from pathlib import Path

import pytest

from verl_compat import native
from verl_compat.catalog import RELEASES
from verl_compat.catalog.releases import read_ranges
from verl_compat.native.patches import PATCHES

FOLDER = Path(native.__file__).parent


def functions():
    for file in FOLDER.rglob("*.py"):
        module = ".".join(file.relative_to(FOLDER).with_suffix("").parts)
        for node in ast.parse(file.read_text("utf-8")).body:
            owner, members = (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
            for member in members:
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    yield f"{module}:{owner}{member.name}", member


FUNCTIONS = dict(functions())


def replaces_something(function):
    """Whether it uses `mock.patch` or `replacing`, or stores a function on an object that is not its own."""
    inner = {node.name for node in ast.walk(function) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute) and ast.unparse(node) in ("mock.patch", "replacing.everywhere"):
            return True
        if isinstance(node, ast.Assign):
            targets = [part for target in node.targets for part in getattr(target, "elts", [target])]
            is_foreign = any(isinstance(t, ast.Attribute) and ast.unparse(t.value) != "self" for t in targets)
            values = map(ast.unparse, getattr(node.value, "elts", [node.value]))
            if is_foreign and any(value in inner or value.startswith(("lambda", "partial(")) for value in values):
                return True
    return False


def test_every_function_that_replaces_something_is_listed():
    found = {name for name, function in FUNCTIONS.items() if replaces_something(function)}

    assert len(found) > 20
    assert found - {patch.made_by for patch in PATCHES} == set()


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.made_by)
def test_a_patch_names_its_function_and_releases(patch):
    assert patch.made_by in FUNCTIONS
    assert read_ranges(patch.releases) <= set(RELEASES)
