"""Importing the package does nothing, and its lazy names are typed."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import verl_compat
from verl_compat.catalog.stable_names import OWN_NAMES, STABLE_NAMES

QUESTIONS = """
import os, sys
before = dict(os.environ), list(sys.meta_path)
import verl_compat, verl_compat.aliases
if verl_compat.has("DataProto"):
    verl_compat.detect().release
dir(verl_compat)
assert not hasattr(verl_compat, "no_such_name")
assert not {"verl", "torch", "ray", "transformers"} & set(sys.modules)
assert (dict(os.environ), [f for f in sys.meta_path if "verl" in type(f).__module__]) == (before[0], [])
"""


@pytest.mark.parametrize("_", ["no verl", pytest.param("verl", marks=pytest.mark.verl)])
def test_importing_and_asking_load_and_patch_nothing(_):
    subprocess.run([sys.executable, "-c", QUESTIONS], check=True)


def test_type_checkers_see_each_lazy_name_where_the_tables_have_it():
    (block,) = (node for node in ast.parse(Path(verl_compat.__file__).read_text()).body if isinstance(node, ast.If))
    typed = {alias.asname: f"{node.module}:{alias.name}" for node in block.body for alias in node.names}
    places = {**STABLE_NAMES, **{name: [f"{module}:{name}"] for name, module in OWN_NAMES.items()}}
    assert typed.keys() == places.keys()
    assert [name for name, path in typed.items() if path not in places[name]] == []


def test_with_no_verl_the_package_can_still_be_inspected():
    if verl_compat.has("DataProto"):
        pytest.skip("verl is installed")
    assert {"detect", "has", "require", "ConfigError"} <= set(verl_compat.__all__)
    assert "DataProto" not in dict(inspect.getmembers(verl_compat))
    with pytest.raises(verl_compat.UnavailableError, match="verl is not installed"):
        from verl_compat import DataProto  # noqa: F401
