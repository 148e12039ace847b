"""The table of what has run. The recorder runs in a real pytest, on a small repository of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from feature_table import PAGE, Cell, Table
from features import FEATURES

ROOT = Path(__file__).parents[2]
MODES = """
import os, pathlib, pytest

def test_colocated():
    exec(os.environ.get("COLOCATED", ""))

def test_separate():
    exec(os.environ.get("SEPARATE", ""))

def test_fully_async(refused):
    with refused(NotImplementedError, match="lacks"):
        exec(os.environ.get("FULLY_ASYNC", "raise NotImplementedError('lacks')"))

def test_of_no_row():
    pass
"""


def git(table, *words):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@localhost", "-c", "commit.gpgsign=false", *words]
    return subprocess.check_output(command, cwd=table.root, text=True).strip()


@pytest.fixture
def table(tmp_path):
    """Beside it lies what the recorder reads of verl's wheel."""
    files = {
        "site/verl/__init__.py": "",
        "site/verl/protocol.py": "class DataProto: pass",
        "site/verl/version/version": "0.6.1",
        "site/verl-0.6.1.dist-info/WHEEL": "Wheel-Version: 1.0",
        "project/pytest.ini": "",
        "project/.gitignore": "__pycache__/\n.*cache/",
        "project/matrix/runs.jsonl": "",
        f"project/{PAGE}": "<!-- generated -->\n<!-- end -->",
        "project/tests/trainer/test_modes.py": MODES,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    table = Table(tmp_path / "project")
    for command in ("init -q", "add .", "commit -qm first"):
        git(table, *command.split())
    return table


def run(table, option, **variables):
    path = os.pathsep.join(map(str, [table.root.with_name("site"), ROOT, ROOT / "matrix", ROOT / "tests/support"]))
    environment = os.environ | variables | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-v", "-p", "recorded_runs", option]
    done = subprocess.run(command, cwd=table.root, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def outcomes(table):
    return {feature.strip("`"): cell.outcome for (_, feature), cell in table.cells().items()}


def cell(feature, outcome="ok", release="0.6.1", commit="a", time="2026-01-01", seconds=1, test="one"):
    return Cell(release, f"`{feature}`", commit, "a CPU", time, seconds, {test: outcome})


def test_the_page_shows_the_committed_cells():
    assert Table().page() == (ROOT / PAGE).read_text("utf-8"), "run `nox -s runs`"


def test_each_pattern_of_each_row_matches_a_test():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "--full"]
    tests = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()

    patterns = {text: pattern for feature in FEATURES for text, pattern in feature.patterns.items()}
    assert [text for text, pattern in patterns.items() if not any(map(pattern.fullmatch, tests))] == []


def test_results_reach_the_page_with_their_commit_only_when_asked(table):
    run(table, "--record", SEPARATE="assert False")
    assert git(table, "status", "--porcelain") == ""

    table.write()

    page = (table.root / PAGE).read_text("utf-8")
    assert "|`colocated`||ok¹||||||\n|`separate`||failed¹||||||\n|`fully_async`||refused¹||||||\n" in page
    assert f"|{git(table, 'rev-parse', 'HEAD')[:10]}|" in page and f"{os.cpu_count()} cores|" in page
    assert table.commit(), "filling can go on before the table is committed"


def test_a_skip_is_no_result_and_a_refusal_must_be_seen(table):
    run(table, "--record", COLOCATED="pytest.skip('no')", FULLY_ASYNC="pass")

    assert outcomes(table) == {"separate": "ok", "fully_async": "failed"}


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("project/pytest.ini", "the tree differs"),
        ("project/conftest.py", "the tree differs"),
        ("site/verl-0.6.1.dist-info/direct_url.json", "not a released wheel"),
    ],
)
def test_other_code_does_not_pass_for_the_commit_or_the_release(table, file, reason):
    (table.root.parent / file).write_text("# changed")

    assert reason in run(table, "--record")
    assert outcomes(table) == {}


def test_an_edit_during_the_run_ends_the_recording(table):
    assert "changed during the run" in run(table, "--record", SEPARATE="pathlib.Path('pytest.ini').write_text('#')")
    assert outcomes(table) == {"colocated": "ok"}


def test_filling_goes_cheapest_first_and_on_from_where_it_was_stopped(table):
    for feature, seconds in {"colocated": 9, "separate": 2, "fully_async": 30}.items():
        table.note(cell(feature, release="0.9.1", seconds=seconds))

    run(table, "--fill=10", COLOCATED="os._exit(1)")
    assert [feature for release, feature in table.cells() if release == "0.6.1"] == ["`separate`"]

    assert "1 passed, 3 deselected" in run(table, "--fill=10")
    assert "`colocated`" not in table.empty("0.6.1") and "`fully_async`" in table.empty("0.6.1")


def test_runs_of_one_commit_add_up_and_a_later_commit_replaces_them(table):
    table.note(cell("separate", "failed"))
    table.note(cell("separate", time="2026-01-02", test="another"))
    assert outcomes(table) == {"separate": "failed"}
    assert "`separate`" in table.empty("0.6.1"), "this commit may have fixed it"

    table.note(cell("separate", commit="b", time="2026-01-03", test="another"))
    assert outcomes(table) == {"separate": "ok"}
