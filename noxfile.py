# /// script
# dependencies = ["nox[uv]", "PyYAML"]
# ///
"""The test matrix. Plain `nox` is what CI runs; `nox -l` lists the rest."""

from __future__ import annotations

import sys
from pathlib import Path

import nox

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parent / "matrix")]

from pass_table import PassTable
from verl_compat.testing.nox import RELEASES, install_verl, prepare_session
from wheels import TORCH

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "core", "tests"]

PROJECT = nox.project.load_toml(Path(__file__).with_name("pyproject.toml"))
TEST_TOOLS = nox.project.dependency_groups(PROJECT, "test")
TABLE = PassTable()
each_release = nox.parametrize("verl", RELEASES)


def run_pytest(session: nox.Session, *arguments: str) -> bool:
    """Run pytest and enter it in the table. False if it failed, or if nothing passed."""
    report = Path(session.create_tmp(), "junit.xml")
    report.unlink(missing_ok=True)
    try:
        session.run("pytest", "-q", f"--junitxml={report}", *arguments, *session.posargs)
        finished = True
    except nox.command.CommandFailed:
        finished = False
    session.notify("table", posargs=[])
    return TABLE.enter(session.name, report, finished)


def run_on_verl(session: nox.Session, verl: str, *arguments: str) -> None:
    TABLE.expect(session.name)
    install_verl(session, verl)
    session.install("-e", ".", *TEST_TOOLS)
    # Two processes, since the CPU backend patches the one that it runs in. Tests picked by hand may be of one kind.
    groups = ["verl or cluster"] if session.posargs else ["verl and not cluster", "cluster"]
    outcomes = [run_pytest(session, "-m", group, *arguments) for group in groups]
    if not all(outcomes):
        session.error("a test failed, or none ran")


def run_core(session: nox.Session, marks: str) -> None:
    if not run_pytest(session, "-m", marks):
        session.error("a test failed, or none ran")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and the direction of imports."""
    session.install("-e", ".", *TEST_TOOLS, *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def core(session: nox.Session) -> None:
    """The tests that need no verl, and the check that the catalog is fresh."""
    session.install("-e", ".", *TEST_TOOLS)
    run_core(session, "not verl and not cluster")


@nox.session
@each_release
def tests(session: nox.Session, verl: str) -> None:
    """The tests that need verl, on one real wheel. Slow scenarios run once per API generation."""
    run_on_verl(session, verl)


@nox.session
@each_release
def full(session: nox.Session, verl: str) -> None:
    """Every test that needs verl, the slow ones too."""
    run_on_verl(session, verl, "--full")


@nox.session
def quick(session: nox.Session) -> None:
    """The tests that need no verl and no download."""
    session.install("-e", ".", *TEST_TOOLS)
    run_core(session, "not verl and not cluster and not wheels")


@nox.session(reuse_venv=False)
@each_release
def plain_install(session: nox.Session, verl: str) -> None:
    """Install verl with no pins, and mend it with the line that doctor prints."""
    prepare_session(session)
    session.install(f"verl=={verl}", TORCH, "pip", "-e", ".")
    session.run("python", "matrix/mend_plain_install.py")


@nox.session
def example(session: nox.Session) -> None:
    """Install real verl and run an example: nox -s example -- [RELEASE] [SCRIPT]."""
    scripts = [argument for argument in session.posargs if argument.endswith(".py")]
    releases = [argument for argument in session.posargs if argument not in scripts]
    install_verl(session, releases[0] if releases else RELEASES[-1])
    session.install("-e", ".")
    for script in scripts or ["examples/imports.py"]:
        session.run("python", script)


@nox.session
def catalog(session: nox.Session) -> None:
    """Regenerate the catalog from matrix/releases.txt, and list what needs a verdict."""
    session.install("-e", ".", "pip")
    session.run("python", "matrix/generate.py")


@nox.session
def pins(session: nox.Session) -> None:
    """Lock the stacks in matrix/stacks anew."""
    session.install("-e", ".", "uv")
    session.run("python", "matrix/lock_pins.py")


@nox.session(python=False)
def table(session: nox.Session) -> None:
    """Print the pass table. The test sessions queue this by themselves."""
    print(TABLE)
