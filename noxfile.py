# /// script
# dependencies = ["nox[uv]", "PyYAML", "wrapt"]
# ///
"""The test matrix. Plain `nox` is what CI runs; `nox -l` lists the rest."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

import nox

ROOT = Path(__file__).parent.resolve()
sys.path[:0] = [str(ROOT), str(ROOT / "matrix")]

import feature_table
from branch_coverage import Coverage
from pass_table import PassTable
from shared_bytecode import SharedBytecode
from verl_compat.catalog.releases import RELEASES, pins_file
from verl_compat.testing.nox import install_verl, prepare_session
from wheels import TORCH

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "trinity", "core", "tests", "engines", "coverage"]

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
TEST_TOOLS = nox.project.dependency_groups(PROJECT, "test")
# Two processes, since the CPU backend patches the one that it runs in. Tests picked by hand may be of one kind.
ON_VERL = ["cluster", "verl and not cluster"]
# The newest release of each API generation.
GENERATIONS = ["0.6.1", "0.7.1", RELEASES[-1]]
SWEPT = [GENERATIONS[0], GENERATIONS[-1]]
# The oldest that verl allows, the two that its images pin, and the newest.
RAYS = ["2.41.0", "2.46.0", "2.54.1", "newest"]
# The release that rllm and Trinity were written for, and the newest.
PROJECT_RELEASES = ["0.8.0", RELEASES[-1]]
# What the two import as they train. Their own lists add dashboards, clients of services and a CUDA torch.
PROJECT_NEEDS = [
    "aiosqlite",
    "fire",
    "greenlet",
    "jsonlines",
    "math_verify",
    "nvidia-ml-py",
    "polars",
    "sqlalchemy",
    "word2number",
]
QUICK = "not verl and not cluster and not wheels"
#: The percentage of branches that the MEASURED sessions must take together.
COVERAGE_FLOOR = 85
MEASURED = {"core", *(f"tests(verl='{r}')" for r in RELEASES), *(f"engines(verl='{r}')" for r in GENERATIONS)}
# What must work on verl's main: names, config, `run`, `Workers` and `Rollout`.
ON_MAIN = ["tests/installed", "tests/config", "tests/trainer/test_modes.py", "tests/rollout", "tests/workers"]
TABLE = PassTable()
BYTECODE = SharedBytecode()
#: The sessions of this run of nox that should have recorded their branches.
RECORDED: set[str] = set()
each_release = nox.parametrize("verl", RELEASES)


@contextmanager
def shared_bytecode(session: nox.Session) -> Iterator[None]:
    environment = Path(session.virtualenv.location)
    BYTECODE.fill(environment)
    yield
    BYTECODE.offer(environment)


@cache
def branches() -> Coverage:
    # pytest loads the first with a loader of its own, and Ray runs the second as a script.
    omit = [ROOT / "verl_compat/testing" / name for name in ("fixtures.py", "launcher.py")]
    return Coverage([ROOT / "verl_compat", ROOT / "adapters/verl_compat_adapters"], ROOT / ".cache/branches", omit)


def start_coverage(session: nox.Session) -> dict[str, str]:
    """The variables under which tests record their branches. Chosen tests, or another verl, are not measured."""
    if session.name not in MEASURED or session.posargs or os.environ.get("VERL_CHECKOUT"):
        return {}
    RECORDED.add(session.name)
    # The marked code is compiled for the Python that runs nox.
    folder = Path(session.virtualenv.location, "lib", "python{}.{}".format(*sys.version_info), "site-packages")
    return branches().start(session.name, folder) if folder.is_dir() else {}


def run_pytest(session: nox.Session, groups: list[str], *arguments: str) -> list[Path]:
    """Run a pytest for each marker expression, side by side, enter them in the table, and return their reports."""
    # Not create_tmp(), which moves TMPDIR into the environment, where Ray refuses to start.
    reports = [Path(session.virtualenv.location, f"{marks}.xml") for marks in groups]
    recording = start_coverage(session)

    def finishes(marks: str, report: Path, output: IO[str]) -> bool:
        report.unlink(missing_ok=True)
        command = ["pytest", "-q", f"--junitxml={report}", "-m", marks, *arguments, *session.posargs]
        with suppress(nox.command.CommandFailed):
            return bool(session.run(*command, env=recording, stdout=output))
        return False

    with shared_bytecode(session), ThreadPoolExecutor() as pool, TemporaryFile("w+") as held_back:
        finished = list(pool.map(finishes, groups, reports, [sys.stdout, held_back]))
        held_back.seek(0)
        print(held_back.read(), end="", flush=True)
    session.notify("table", posargs=[])
    outcomes = [TABLE.enter(session.name, report, ok) for report, ok in zip(reports, finished, strict=True)]
    if not all(outcomes):
        session.error("a test failed, or none ran")
    return reports


def install_for_tests(session: nox.Session, verl: str, *, engines: bool) -> None:
    TABLE.expect(session.name)
    install_verl(session, verl, engines=engines)
    session.install("-e", ".", *TEST_TOOLS)


def run_on_verl(session: nox.Session, verl: str, *arguments: str, engines: bool = False) -> list[Path]:
    install_for_tests(session, verl, engines=engines)
    groups = ["(verl or cluster)"] if session.posargs else ON_VERL
    return run_pytest(session, groups if engines else [f"{marks} and not engines" for marks in groups], *arguments)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and the direction of imports."""
    session.install("-e", ".", *TEST_TOOLS, *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
@nox.parametrize("trinity,verl", [("0.2.0", "0.7.0"), ("0.4.1", "0.7.0"), ("0.5.2", "0.7.1"), ("0.6.0", "0.8.0")])
def trinity(session: nox.Session, trinity: str, verl: str) -> None:
    """Build a real Trinity's config on a verl that it imports with, and save it for the sessions that follow."""
    install_verl(session, verl)
    session.install("-e", ".")
    folder = f".cache/trinity/{trinity}"
    session.install("--no-deps", "--target", folder, f"trinity-rft=={trinity}")
    with shared_bytecode(session):
        session.run("python", "tests/config/export_trinity.py", folder)


def train_project(session: nox.Session, verl: str, tests: str, *packages: str) -> None:
    """Both projects need transformers 5 and a new vLLM, so each verl runs on the newest release's pins."""
    install_for_tests(session, RELEASES[-1], engines=True)
    session.install(*PROJECT_NEEDS, "-c", str(pins_file(RELEASES[-1])))
    session.install("--no-deps", f"verl=={verl}", *packages)
    feature_table.record(verl, run_pytest(session, ["cluster"], "--full", tests))


@nox.session(tags=["projects"])
@nox.parametrize("verl", PROJECT_RELEASES)
def trinity_trains(session: nox.Session, verl: str) -> None:
    """Trinity-RFT's wheel trains, unedited, on real vLLM."""
    # Trinity does not work with vLLM 0.24.
    packages = ["trinity-rft==0.6.0", "vllm==0.22.1", "gguf==0.19.0"]
    train_project(session, verl, "tests/adapters/trinity/test_real_trinity.py", *packages)


@nox.session(tags=["projects"])
@nox.parametrize("verl", PROJECT_RELEASES)
def rllm_trains(session: nox.Session, verl: str) -> None:
    """The rllm in RLLM_CHECKOUT trains, unedited, on real vLLM. It has no published package."""
    checkout = Path(os.environ.get("RLLM_CHECKOUT", ""))
    if not (checkout / "rllm" / "trainer").is_dir():
        session.error("Set RLLM_CHECKOUT to the top folder of a checkout of rllm.")
    session.env["PYTHONPATH"] = os.pathsep.join(
        str(checkout.resolve() / part) for part in ("", "rllm-model-gateway/src")
    )
    train_project(session, verl, "tests/adapters/rllm/test_real_rllm.py")


@nox.session
def core(session: nox.Session) -> None:
    """The tests that need no verl, and the check that the catalog is fresh."""
    session.install("-e", ".", *TEST_TOOLS)
    marks = "not verl and not cluster"
    # Two processes, since reading the wheels takes minutes.
    run_pytest(session, [marks] if session.posargs else [QUICK, f"{marks} and wheels"])


@nox.session
@each_release
def tests(session: nox.Session, verl: str) -> None:
    """The tests that need verl, on one real wheel. Slow scenarios run once per API generation."""
    run_on_verl(session, verl)


@nox.session
@nox.parametrize("verl", GENERATIONS)
def engines(session: nox.Session, verl: str) -> None:
    """The tests on real vLLM and Megatron, once per API generation."""
    install_for_tests(session, verl, engines=True)
    run_pytest(session, ["engines"])


@nox.session(python=False)
def coverage(session: nox.Session) -> None:
    """Add up the branches that the test sessions took, and hold the floor once all of them have run."""
    covered, listing = branches(), ROOT / ".cache/missed_branches.txt"
    listing.parent.mkdir(exist_ok=True)
    lines = (f"{Path(file).relative_to(ROOT)}:{line}: {kind}\n" for file, line, kind in sorted(covered.missed()))
    listing.write_text("".join(lines), "utf-8")
    print(f"{covered.table(ROOT)}\nThe missed branches are in {listing.relative_to(ROOT)}.", flush=True)
    if absent := sorted(MEASURED - covered.sessions()):
        stop = session.error if RECORDED == MEASURED or "--require-all" in session.posargs else session.skip
        stop(f"the floor is not checked, since these have not run in full on this source: {', '.join(absent)}")
    if (percent := covered.percent()) < COVERAGE_FLOOR:
        session.error(f"the tests take {percent:.1f}% of the branches, and the floor is {COVERAGE_FLOOR}%")


@nox.session
def faults(session: nox.Session) -> None:
    """Plant one-line faults in the core, and list those that the quick tests miss: nox -s faults -- --help."""
    session.install("-e", ".", *TEST_TOOLS)
    session.run("python", "matrix/plant_faults.py", *session.posargs)


def require_checkout(session: nox.Session) -> str:
    if not (checkout := os.environ.get("VERL_CHECKOUT")):
        session.error("Set VERL_CHECKOUT to the top folder of a checkout of verl.")
    return checkout


@nox.session(tags=["main"])
def main_rows(session: nox.Session) -> None:
    """List the decisions and traits that the verl in VERL_CHECKOUT would need as the next release."""
    checkout = require_checkout(session)
    session.install("-e", ".", "pip")
    session.run("python", "matrix/try_checkout.py", checkout)


@nox.session(tags=["main"])
def main_tests(session: nox.Session) -> None:
    """Names, config, training and rollouts on the verl in VERL_CHECKOUT, with the newest release's pins."""
    require_checkout(session)
    run_on_verl(session, RELEASES[-1], *([] if session.posargs else ON_MAIN))


@nox.session
@nox.parametrize("ray", RAYS)
def rays(session: nox.Session, ray: str) -> None:
    """The CPU cluster, and training on it, with another Ray than the pinned one."""
    install_for_tests(session, "0.7.1", engines=False)
    session.install("--upgrade", "--no-deps", "ray" if ray == "newest" else f"ray=={ray}")
    run_pytest(session, ["cluster"], "--full", "tests/testing/test_cluster.py")


@nox.session
@each_release
def full(session: nox.Session, verl: str) -> None:
    """Every test that needs verl, the slow ones and the engines too. It updates the table of what has run."""
    reports = run_on_verl(session, verl, "--full", engines=True)
    if not os.environ.get("VERL_CHECKOUT"):
        feature_table.record(verl, reports)


@nox.session
@nox.parametrize("verl", SWEPT)
def settings(session: nox.Session, verl: str) -> None:
    """Train with each setting that changes the maths, on an old and a new release, and compare the two."""
    install_verl(session, verl)
    session.install("-e", ".")
    files = {release: ROOT / f".cache/settings-{release}.json" for release in SWEPT}
    files[verl].parent.mkdir(exist_ok=True)
    if not session.posargs:
        files[verl].unlink(missing_ok=True)
    session.run("python", "matrix/try_settings.py", files[verl], *session.posargs)
    if verl == SWEPT[-1]:
        session.run("python", "matrix/try_settings.py", *files.values())


@nox.session
def quick(session: nox.Session) -> None:
    """The tests that need no verl and no download."""
    session.install("-e", ".", *TEST_TOOLS)
    run_pytest(session, [QUICK])


@nox.session(python=["3.10", "3.12"])
def pythons(session: nox.Session) -> None:
    """The quick tests on the other Pythons."""
    session.install("-e", ".", *TEST_TOOLS)
    run_pytest(session, [QUICK])


@nox.session(python="3.10", venv_backend="uv")
def lowest(session: nox.Session) -> None:
    """The quick tests at the lowest versions that pyproject.toml allows."""
    session.install(*TEST_TOOLS)
    session.install("--resolution=lowest-direct", "--upgrade", "-e", ".[timeslice]")
    run_pytest(session, [QUICK])


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "sdist", "git", "py_modules"])
def install(session: nox.Session, source: str) -> None:
    """Install the project as a user would, and train outside the checkout."""
    install_verl(session, RELEASES[-1])
    session.install("build")
    with TemporaryDirectory() as outside:
        session.run("python", "-m", "build", "--outdir", outside, silent=True)
        wheel, sdist = (str(next(Path(outside).glob(pattern))) for pattern in ("*.whl", "*.tar.gz"))
        with session.chdir(outside):
            if source == "py_modules":
                session.install(*PROJECT["project"]["dependencies"])
                session.run("python", str(ROOT / "matrix/train_through_py_modules.py"), wheel)
            else:
                session.install({"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}[source])
                session.run("python", shutil.copy(ROOT / "examples/train.py", outside), "--steps=3")


@nox.session
def downstream(session: nox.Session) -> None:
    """The example project's own matrix, on the oldest and the newest release."""
    session.install("-e", ".", "nox[uv]")
    sessions = [f"tests(verl='{release}')" for release in (RELEASES[0], RELEASES[-1])]
    session.run("nox", "-f", "examples/downstream/noxfile.py", "-s", *sessions)


@nox.session(reuse_venv=False)
@each_release
def plain_install(session: nox.Session, verl: str) -> None:
    """Install verl with no pins, and fix it with the line that doctor prints."""
    prepare_session(session)
    session.install(f"verl=={verl}", TORCH, "pip", "-e", ".")
    session.run("python", "matrix/fix_plain_install.py")


@nox.session
def example(session: nox.Session) -> None:
    """Install real verl, show what imports resolve to, and train: nox -s example -- [RELEASE [ARGUMENT ...]]."""
    release, *arguments = session.posargs or [RELEASES[-1]]
    install_verl(session, release)
    session.install("-e", ".")
    session.run("python", "-W", "ignore", "examples/imports.py")
    session.run("python", "-W", "ignore", "examples/train.py", *arguments)


@nox.session
def real(session: nox.Session) -> None:
    """Train a published model on real vLLM: nox -s real -- [RELEASE [ARGUMENT ...]]."""
    release, *arguments = session.posargs or [RELEASES[-1]]
    install_verl(session, release, engines=True)
    session.install("-e", ".")
    # The pinned vLLM was built for another torch, so its CUDA kernels would not load here.
    with session.chdir(session.invoked_from):
        session.run("python", "-W", "ignore", str(ROOT / "examples/real.py"), "--cpu", *arguments)


@nox.session(python=False)
def gpu(session: nox.Session) -> None:
    """On one GPU, with the active environment's verl and vLLM: the CUDA tests and the real job, for the table."""
    # Our pinned vLLM has no kernels for our pinned torch. nox may have put an environment of its own in front.
    path = os.pathsep.join(folder for folder in os.get_exec_path() if "_nox_script_mode" not in folder)
    python = shutil.which("python", path=path) or sys.executable
    code = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "adapters"), os.environ.get("PYTHONPATH")]))
    session.run(python, "matrix/run_on_gpu.py", *session.posargs, env={"PYTHONPATH": code}, external=True)


@nox.session
def catalog(session: nox.Session) -> None:
    """Regenerate the catalog from matrix/releases.txt, and list what needs a decision."""
    session.install("-e", ".", "pip")
    session.run("python", "matrix/generate.py")


@nox.session(python=False)
def next_release(session: nox.Session) -> None:
    """After a new line in matrix/releases.txt: the catalog, and once everything has a decision, the matrix."""
    # Two more noxes, since the second must read the releases that the first has written.
    session.run(sys.executable, "-m", "nox", "-s", "catalog")
    session.run(sys.executable, "-m", "nox", *session.posargs)


@nox.session
def pins(session: nox.Session) -> None:
    """Lock the stacks in matrix/stacks anew."""
    session.install("-e", ".", "uv")
    session.run("python", "matrix/lock_pins.py")


@nox.session(python=False)
def table(session: nox.Session) -> None:
    """Print the pass table. The test sessions queue this by themselves."""
    print(TABLE)
