"""A patch wraps its target, and its undo leaves no trace."""

import asyncio
import sys
from types import ModuleType

import pytest

from verl_compat.installed.patching import patch

SOURCE = """
def double(x): return 2 * x
class Base:
    def name(self): return "base"
    async def later(self): return 1
class Child(Base): pass
"""


@pytest.fixture
def library(monkeypatch):
    module, importer = ModuleType("library"), ModuleType("importer")
    exec(SOURCE, vars(module))
    importer.double = module.double
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setitem(sys.modules, "importer", importer)
    return module


@patch("library:double")
def add(amount, double, x):
    return double(x) + amount


@patch("library:double")
def negate(double, x):
    return -double(x)


@patch("library:Base.name")
def with_class(name):
    return f"{name()} of {type(name.__self__).__name__}"


def test_a_function_is_replaced_where_it_was_imported_and_comes_back(library):
    own = library.double

    with add.apply(1):
        kept = library.double
        assert (library.double(2), sys.modules["importer"].double(2)) == (5, 5)

    assert library.double is sys.modules["importer"].double is own
    assert kept(2) == 4


def test_a_function_can_be_replaced_in_one_module_only(library):
    with patch("importer:double", only_there=True)(negate.function).apply():
        assert (library.double(2), sys.modules["importer"].double(2)) == (4, -4)


def test_a_patched_function_that_can_be_pickled():
    cloudpickle = pytest.importorskip("ray.cloudpickle")

    assert cloudpickle.loads(cloudpickle.dumps(add.around(abs, 10)))(-2) == 12


def test_applying_again_does_not_wrap_twice(library):
    add.apply(1), negate.apply(), add.apply(10)

    assert library.double(2) == -14


def test_an_undo_under_a_later_patch(library):
    first, _ = add.apply(1), negate.apply()

    first.close()

    assert library.double(2) == -4


def test_a_method_of_a_class_a_subclass_and_one_object(library):
    one, other = library.Child(), library.Child()

    with with_class.apply():
        assert one.name() == "base of Child"
    with with_class.on(library.Child):
        assert (one.name(), library.Base().name()) == ("base of Child", "base")
    with with_class.on(one):
        assert (one.name(), other.name()) == ("base of Child", "base")

    assert "name" not in {*vars(one), *vars(library.Child)}


def test_a_coroutine(library):
    @patch("library:Base.later")
    async def one_more(later):
        return await later() + 1

    one_more.apply()

    assert asyncio.iscoroutinefunction(library.Base().later)
    assert asyncio.run(library.Base().later()) == 2


def test_a_patch_for_another_release_imports_nothing():
    with patch("no_such_module:name", when=False)(print).apply():
        assert "no_such_module" not in sys.modules
