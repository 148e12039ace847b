import os
import signal
import subprocess
import sys
import textwrap

import pytest

from branch_coverage import Coverage

SOURCE = '''\
def sign(x):
    """Kept."""
    if x < 0:
        return -1
    return 1 if x else 0

def first(items):
    for item in items:
        try:
            return int(item)
        except ValueError:
            pass

def declared(): ...
'''


@pytest.fixture
def module(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text(SOURCE)
    return tmp_path / "package/__init__.py"


@pytest.fixture
def measure(module, tmp_path):
    def run(session, program, status=0):
        coverage = Coverage([module.parent], tmp_path / "cache")
        environment = os.environ | coverage.start(session, tmp_path)
        program = f"import os, site; site.addsitedir('.'); from package import *\n{textwrap.dedent(program)}"
        # -S keeps out the recorder of the session that runs this test.
        assert subprocess.run([sys.executable, "-Sc", program], cwd=tmp_path, env=environment).returncode == status
        return coverage

    return run


def missed(coverage):
    return sorted(branch[1:] for branch in coverage.missed())


def test_marked_code_means_the_same_and_shows_what_was_missed(measure, tmp_path):
    coverage = measure("a", "assert (sign(0), first('7'), sign.__doc__) == (0, 7, 'Kept.')")

    assert missed(coverage) == [(3, "true"), (5, "true"), (8, "end of loop"), (11, "except")]
    assert coverage.percent() == pytest.approx(100 * 5 / 9)
    assert coverage.table(tmp_path).split()[-4:] == ["total", "9", "4", "55.6%"]


def test_sessions_add_up_and_a_rerun_replaces_its_own(measure):
    measure("a", "sign(-1), sign(0), sign(1)")
    both = measure("b", "first('x')")
    assert (missed(both), both.sessions()) == ([], {"a", "b"})

    again = measure("b", "")
    assert ({line for line, _ in missed(again)}, again.sessions()) == ({7, 8, 11}, {"a"})


def test_a_fork_that_is_killed_still_counts(measure):
    program = """
        if os.fork() == 0:
            sign(-1)
        else:
            os.wait()
        os.kill(os.getpid(), 9)
    """
    assert (3, "true") not in missed(measure("a", program, -signal.SIGKILL))


def test_data_from_other_source_is_not_counted(measure, module, tmp_path):
    measure("a", "sign(1)")
    module.write_text(SOURCE.replace("x < 0", "x > 0"))

    assert Coverage([module.parent], tmp_path / "cache").percent() == 0
