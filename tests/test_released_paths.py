"""Each module of the last release still imports, and still has its functions and classes.

`data/released_modules.txt` has a line for each module: its name, and then theirs.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from verl_compat import _moved

LINES = (Path(__file__).parent / "data/released_modules.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES)}


def lacking(modules):
    return [f"{module}:{name}" for module in modules for name in RELEASED[module] if not _has(module, name)]


def _has(module, name):
    return hasattr(import_module(module), name)


def needs(module):
    """What a module needs before it imports: a release of verl, a GPU, or nothing."""
    if module.endswith("cuda_memory"):
        return "a GPU"
    if ".backport." in module:
        return "0.6.1"
    parts = (".loops.", ".backend.", "old_", "task_runner", "runner_actor", "object_store", "testing.", ".wpi.")
    return "0.9.1" if any(part in module for part in parts) else None


def test_every_module_is_found():
    assert [module for module in RELEASED if find_spec(module) is None] == []


def test_every_name_is_there():
    assert lacking(module for module in RELEASED if needs(module) is None) == []


@pytest.mark.verl
@pytest.mark.sampled("0.6.1", "0.9.1")
def test_every_name_that_needs_verl_is_there():
    from verl_compat import detect

    if not (modules := [module for module in RELEASED if needs(module) == detect().release]):
        pytest.skip("each of these modules is tried on 0.6.1 or on 0.9.1")
    assert lacking(modules) == []


def test_a_module_with_one_new_home_is_that_module():
    assert import_module("verl_compat.workers.metrics") is import_module("verl_compat.native.workers.metrics")


def test_only_released_modules_are_listed_as_moved():
    assert {f"verl_compat.{module}" for module in _moved.MODULES} <= RELEASED.keys()


def test_a_module_that_never_was_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        import_module("verl_compat.workers.nothing")
    with pytest.raises(ImportError, match="nothing"):
        from verl_compat.workers.placement import nothing  # noqa: F401
