import importlib.util
import os
import py_compile
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

from shared_bytecode import SharedBytecode


def write(path, text, time):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (time, time))


@pytest.fixture
def filled(tmp_path):
    """Fills a second environment from one that compiled `x = 1`. Returns the second one's source file."""

    def fill(first_now, second):
        old, new = tmp_path / "first/m.py", tmp_path / "second/m.py"
        write(old, "x = 1", 100)
        py_compile.compile(str(old), invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        write(old, *first_now)
        write(new, second, 200)
        shared = SharedBytecode()
        shared.offer(old.parent)
        shared.fill(new.parent)
        shared.fill(tmp_path / "without the file")
        return new

    return fill


def test_the_same_file_needs_no_compiling(filled):
    source, names = filled(("x = 1", 100), "x = 1"), {}
    loader = SourceFileLoader("m", str(source))
    loader.source_to_code = lambda *_, **__: pytest.fail("compiled again")

    exec(code := loader.get_code("m"), names)

    assert (names["x"], code.co_filename) == (1, str(source))


@pytest.mark.parametrize("first_now", [("x = 1", 100), ("x = 2", 150)], ids=["another file", "stale bytecode"])
def test_bytecode_of_other_source_is_not_handed_on(filled, first_now):
    assert not Path(importlib.util.cache_from_source(filled(first_now, "x = 2"))).exists()
