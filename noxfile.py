# /// script
# dependencies = ["nox[uv]", "PyYAML", "wrapt"]
# ///
"""The test matrix. Plain `nox` is the first tier, `.ci/run` is all of CI, and `nox -l` lists every session."""

from __future__ import annotations

import atexit
import math
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

import nox

ROOT = Path(__file__).parent.resolve()
sys.path[:0] = [str(ROOT), str(ROOT / "matrix")]

from branch_coverage import Coverage
from feature_table import Table
from pass_table import PassTable
from shared_bytecode import SharedBytecode
from verl_compat.catalog.releases import RELEASES, pins_file
from verl_compat.testing.nox import install_verl, prepare_session
from wheels import TORCH

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|venv"
nox.options.reuse_venv = "yes"
OLDEST, NEWEST = RELEASES[0], RELEASES[-1]
# The first tier. .ci/run goes on with the tag `releases`.
nox.options.sessions = ["lint", "trinity", "quick", f"tests(verl='{OLDEST}')", f"tests(verl='{NEWEST}')"]

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
TEST_TOOLS = nox.project.dependency_groups(PROJECT, "test")
# Two processes, since the CPU backend patches the one that it runs in. Tests picked by hand may be of one kind.
ON_VERL = ["cluster", "verl and not cluster"]
# The newest release of each API generation.
GENERATIONS = ["0.6.1", "0.7.1", NEWEST]
SWEPT = [GENERATIONS[0], GENERATIONS[-1]]
# The oldest that verl allows, the two that its images pin, and the newest.
RAYS = ["2.41.0", "2.46.0", "2.54.1", "newest"]
# Each Trinity, and a verl that it imports with. These three share their pins.
TRINITIES = {"0.2.0": "0.7.0", "0.4.1": "0.7.0", "0.5.2": "0.7.1", "0.6.0": "0.8.0"}
# The release that rllm and Trinity were written for, and the newest.
PROJECT_RELEASES = ["0.8.0", NEWEST]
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
MEASURED = {
    "quick",
    *(f"tests(verl='{release}')" for release in RELEASES),
    *(f"slow(ray={ray})" for ray in (False, True)),
    *(f"engines(verl='{release}')" for release in GENERATIONS),
}
# What must work on verl's main: names, config, `run`, `Workers` and `Rollout`.
ON_MAIN = ["tests/installed", "tests/config", "tests/trainer/test_modes.py", "tests/rollout", "tests/workers"]
# `runs --fill` goes over the releases once for each, with the rows that take at most so many seconds.
FILL_ROUNDS = [20, 60, math.inf]
PASSES = PassTable()
# nox tells a session of this flag only by skipping its commands.
INSTALLS_ONLY = "--install-only" in sys.argv
each_release = nox.parametrize("verl", RELEASES)


@atexit.register
def show_passes() -> None:
    if PASSES and not INSTALLS_ONLY:
        print(PASSES)


@cache
def bytecode(environments: Path) -> SharedBytecode:
    """It starts with what the first tier has compiled, which may have been in an earlier run of nox."""
    shared = SharedBytecode()
    for release in (OLDEST, NEWEST):
        shared.offer(environments / f"tests-verl-{release.replace('.', '-')}")
    return shared


@contextmanager
def shared_bytecode(session: nox.Session) -> Iterator[None]:
    environment = Path(session.virtualenv.location)
    bytecode(environment.parent).fill(environment)
    yield
    bytecode(environment.parent).offer(environment)


@cache
def branches() -> Coverage:
    # pytest loads the first with a loader of its own, and Ray runs the second as a script.
    omit = [ROOT / "verl_compat/testing" / name for name in ("fixtures.py", "launcher.py")]
    return Coverage([ROOT / "verl_compat", ROOT / "adapters/verl_compat_adapters"], ROOT / ".cache/branches", omit)


def start_coverage(session: nox.Session) -> dict[str, str]:
    """The variables under which tests record their branches. Chosen tests, or another verl, are not measured."""
    if session.name not in MEASURED or session.posargs or os.environ.get("VERL_CHECKOUT"):
        return {}
    # The marked code is compiled for the Python that runs nox.
    folder = Path(session.virtualenv.location, "lib", "python{}.{}".format(*sys.version_info), "site-packages")
    return branches().start(session.name, folder) if folder.is_dir() else {}


def run_pytest(session: nox.Session, groups: list[str], *arguments: str) -> None:
    """Run a pytest for each marker expression, side by side, and enter them in the table of passes."""
    if INSTALLS_ONLY:
        return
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
    outcomes = [PASSES.enter(session.name, report, ok) for report, ok in zip(reports, finished, strict=True)]
    if not all(outcomes):
        session.error("a test failed, or none ran")


def record(session: nox.Session) -> list[str]:
    """The option that feeds the table of what has run. Chosen tests do not speak for a cell."""
    return [] if session.posargs else ["--record"]


def install_for_tests(session: nox.Session, verl: str, *, engines: bool = False) -> None:
    PASSES.expect(session.name)
    install_verl(session, verl, engines=engines)
    session.install("-e", ".", *TEST_TOOLS)


def install_for_processors(session: nox.Session, verl: str) -> None:
    """With the engines, and able to build the processor of a vision model."""
    install_for_tests(session, verl, engines=True)
    if pins_file(verl) == pins_file(NEWEST):
        # transformers 5 and vLLM need it. The pins have an older one, since this one asks for an older numpy.
        session.install("--no-deps", "mistral-common==1.13.1")


def lanes(session: nox.Session, condition: str = "") -> list[str]:
    return [marks + condition for marks in (["(verl or cluster)"] if session.posargs else ON_VERL)]


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and the direction of imports."""
    session.install("-e", ".", *TEST_TOOLS, *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def trinity(session: nox.Session) -> None:
    """Build the configs of four real Trinity releases, and save them for the tests that follow."""
    for trinity, verl in TRINITIES.items():
        install_verl(session, verl)
        session.install("-e", ".")
        folder = f".cache/trinity/{trinity}"
        session.install("--no-deps", "--target", folder, f"trinity-rft=={trinity}")
        session.run("python", "tests/config/export_trinity.py", folder)
    environment = Path(session.virtualenv.location)
    bytecode(environment.parent).offer(environment)


@nox.session
def quick(session: nox.Session) -> None:
    """The tests that need no verl, and the check that the catalog is what the wheels give."""
    prepare_session(session)
    session.install("-e", ".", *TEST_TOOLS)
    marks = "not verl and not cluster"
    # Two processes, since reading the wheels takes a minute.
    run_pytest(session, [marks] if session.posargs else [QUICK, f"{marks} and wheels"])


@nox.session
@nox.parametrize("verl", [nox.param(r, tags=[] if r in (OLDEST, NEWEST) else ["releases"]) for r in RELEASES])
def tests(session: nox.Session, verl: str) -> None:
    """The tests on one real verl, with training. The newest leaves its slow ones to `slow`."""
    install_for_tests(session, verl)
    condition = " and not sampled" if verl == NEWEST and not session.posargs else ""
    run_pytest(session, lanes(session, f" and not engines{condition}"), *record(session))


@nox.session
@nox.parametrize("ray", [False, True])
def slow(session: nox.Session, ray: bool) -> None:
    """The slow tests on the newest verl: those that start Ray, or the others."""
    install_for_tests(session, NEWEST)
    run_pytest(session, [f"{ON_VERL[0 if ray else 1]} and not engines and sampled"], *record(session))


@nox.session
@nox.parametrize("verl", GENERATIONS)
def engines(session: nox.Session, verl: str) -> None:
    """The tests on real vLLM and Megatron, once per API generation."""
    install_for_tests(session, verl, engines=True)
    run_pytest(session, ["engines"], *record(session))


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual's site into site/. A broken link fails."""
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, "docs"))
    session.run("mkdocs", "build", "--strict")


@nox.session(python=False)
def coverage(session: nox.Session) -> None:
    """Add up the branches that CI's tests took, and hold the floor once all of them have run."""
    covered, listing = branches(), ROOT / ".cache/missed_branches.txt"
    listing.parent.mkdir(exist_ok=True)
    lines = (f"{Path(file).relative_to(ROOT)}:{line}: {kind}\n" for file, line, kind in sorted(covered.missed()))
    listing.write_text("".join(lines), "utf-8")
    print(f"{covered.table(ROOT)}\nThe missed branches are in {listing.relative_to(ROOT)}.", flush=True)
    if absent := sorted(MEASURED - covered.sessions()):
        stop = session.error if "--require-all" in session.posargs else session.skip
        stop(f"the floor is not checked, since these have not run in full on this source: {', '.join(absent)}")
    if (percent := covered.percent()) < COVERAGE_FLOOR:
        session.error(f"the tests take {percent:.1f}% of the branches, and the floor is {COVERAGE_FLOOR}%")


@nox.session
@each_release
def full(session: nox.Session, verl: str) -> None:
    """Every test on one real verl: all the slow ones, and vLLM and Megatron too."""
    install_for_processors(session, verl)
    run_pytest(session, lanes(session), "--full", *record(session))


@nox.session
@each_release
def pictures(session: nox.Session, verl: str) -> None:
    """The tests with pictures. They have their own environment, since torchvision slows every process's start."""
    install_for_processors(session, verl)
    session.install("--no-deps", "torchvision==0.28.0", "qwen-vl-utils==0.0.14")
    # It describes compiled operators that pictures do not use, and that PyPI's build cannot load beside a CPU torch.
    (operators,) = Path(session.virtualenv.location).glob("lib/*/site-packages/torchvision/_meta_registrations.py")
    # Removed first, since it may be a hard link into uv's cache.
    operators.unlink()
    operators.touch()
    files = ["tests/agent_loop/test_media.py", "tests/engines/test_vision.py"]
    run_pytest(session, ["(verl or cluster)"], "--full", *files, *record(session))


@nox.session(tags=["projects"])
@nox.parametrize("verl", PROJECT_RELEASES)
@nox.parametrize("project", ["trinity", "rllm"])
def projects(session: nox.Session, project: str, verl: str) -> None:
    """Trinity-RFT's wheel, or the rllm in RLLM_CHECKOUT, trains unedited on real vLLM."""
    packages = [f"verl=={verl}"]
    if project == "trinity":
        # Trinity does not work with vLLM 0.24.
        packages += ["trinity-rft==0.6.0", "vllm==0.22.1", "gguf==0.19.0"]
    else:
        checkout = Path(os.environ.get("RLLM_CHECKOUT", "")).resolve()
        if not (checkout / "rllm" / "trainer").is_dir():
            session.error("rllm has no published package. Set RLLM_CHECKOUT to the top folder of a checkout.")
        session.env["PYTHONPATH"] = os.pathsep.join(map(str, [checkout, checkout / "rllm-model-gateway/src"]))
    # Both need transformers 5 and a new vLLM, so each verl runs on the newest release's pins.
    install_for_tests(session, NEWEST, engines=True)
    session.install(*PROJECT_NEEDS, "-c", str(pins_file(NEWEST)))
    session.install("--no-deps", *packages)
    run_pytest(session, ["cluster"], "--full", f"tests/adapters/{project}/test_real_{project}.py", *record(session))


@nox.session(python=False)
def gpu(session: nox.Session) -> None:
    """On one GPU, with the active environment's verl and vLLM: the CUDA tests and the real job, for the table."""
    # Our pinned vLLM has no kernels for our pinned torch. nox may have put an environment of its own in front.
    path = os.pathsep.join(folder for folder in os.get_exec_path() if "_nox_script_mode" not in folder)
    python = shutil.which("python", path=path) or sys.executable
    code = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "adapters"), os.environ.get("PYTHONPATH")]))
    session.run(python, "matrix/run_on_gpu.py", *session.posargs, env={"PYTHONPATH": code}, external=True)


@nox.session(python=False)
def runs(session: nox.Session) -> None:
    """Enter the tests' results in docs/runs.md. With `-- --fill`, first run what its empty cells need."""
    if session.posargs not in ([], ["--fill"]):
        session.error("The only option is --fill.")
    table = Table()
    if session.posargs and not table.commit():
        session.error("The tree differs from its commit, so nothing would be recorded. Commit your changes first.")
    try:
        for limit, verl in product(FILL_ROUNDS if session.posargs else [], reversed(RELEASES)):
            if any(seconds <= limit for seconds in table.empty(verl).values()):
                # A test that fails shows in its cell, and the other cells are still worth filling.
                command = [sys.executable, "-m", "nox", "-s", f"full(verl='{verl}')", "--", f"--fill={limit}"]
                session.run(*command, success_codes=[0, 1])
    finally:
        session.log(table.write())


@nox.session
def faults(session: nox.Session) -> None:
    """Plant one-line faults in the core, and list those that the quick tests miss: nox -s faults -- --help."""
    session.install("-e", ".", *TEST_TOOLS)
    session.run("python", "matrix/plant_faults.py", *session.posargs)


@nox.session(tags=["main"])
def verl_main(session: nox.Session) -> None:
    """Test the verl in VERL_CHECKOUT, and list the decisions and traits that it would need as the next release."""
    if not (checkout := os.environ.get("VERL_CHECKOUT")):
        session.error("Set VERL_CHECKOUT to the top folder of a checkout of verl.")
    install_for_tests(session, NEWEST)
    try:
        run_pytest(session, lanes(session, " and not engines"), *([] if session.posargs else ON_MAIN))
    finally:
        if not session.posargs:
            session.run("python", "matrix/try_checkout.py", checkout)


@nox.session
@nox.parametrize("ray", RAYS)
def rays(session: nox.Session, ray: str) -> None:
    """The CPU cluster, and training on it, with another Ray than the pinned one."""
    install_for_tests(session, "0.7.1")
    session.install("--upgrade", "--no-deps", "ray" if ray == "newest" else f"ray=={ray}")
    run_pytest(session, ["cluster"], "--full", "tests/testing/test_cluster.py")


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


@nox.session(venv_backend="uv")
@nox.parametrize("python,resolution", [("3.10", "lowest-direct"), ("3.10", "highest"), ("3.12", "highest")])
def pythons(session: nox.Session, resolution: str) -> None:
    """The quick tests on the other Pythons, and at the lowest versions that pyproject.toml allows."""
    session.install(*TEST_TOOLS)
    session.install(f"--resolution={resolution}", "--upgrade", "-e", ".[timeslice]")
    run_pytest(session, [QUICK])


@nox.session(reuse_venv=False)
def release(session: nox.Session) -> None:
    """Build and check dist/, and train from each source, outside the checkout: nox -s release -- [none|SOURCE ...]."""
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    session.install("build", "twine")
    session.run("python", "-m", "build", silent=True)
    wheel, sdist = (str(next(ROOT.glob(f"dist/*{ending}"))) for ending in (".whl", ".tar.gz"))
    session.run("twine", "check", "--strict", wheel, sdist)
    session.run("python", "matrix/check_dist.py", wheel, sdist)
    if session.posargs == ["none"]:
        return
    sources = {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}", "py_modules": wheel}
    if not set(session.posargs) <= set(sources):
        session.error(f"Choose none, or some of: {', '.join(sources)}.")
    install_verl(session, NEWEST)
    session.install("pip")
    with shared_bytecode(session), TemporaryDirectory() as outside, session.chdir(outside):
        for source in session.posargs or sources:
            session.install(sources[source])
            if source != "py_modules":
                session.run("python", shutil.copy(ROOT / "examples/train.py", outside), "--steps=1")
            session.run("python", "-m", "pip", "uninstall", "--yes", "verl-compat", silent=True)
            if source == "py_modules":
                session.run("python", str(ROOT / "matrix/train_through_py_modules.py"), wheel)


@nox.session
def downstream(session: nox.Session) -> None:
    """The example project's own matrix, on the oldest and the newest release."""
    session.install("-e", ".", "nox[uv]")
    sessions = [f"tests(verl='{release}')" for release in (OLDEST, NEWEST)]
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
    release, *arguments = session.posargs or [NEWEST]
    install_verl(session, release)
    session.install("-e", ".")
    session.run("python", "-W", "ignore", "examples/imports.py")
    session.run("python", "-W", "ignore", "examples/train.py", *arguments)


@nox.session
def real(session: nox.Session) -> None:
    """Train a published model on real vLLM: nox -s real -- [RELEASE [ARGUMENT ...]]."""
    release, *arguments = session.posargs or [NEWEST]
    install_verl(session, release, engines=True)
    session.install("-e", ".")
    # The pinned vLLM was built for another torch, so its CUDA kernels would not load here.
    with session.chdir(session.invoked_from):
        session.run("python", "-W", "ignore", str(ROOT / "examples/real.py"), "--cpu", *arguments)


@nox.session
def catalog(session: nox.Session) -> None:
    """Regenerate the catalog from matrix/releases.txt, and list what needs a decision."""
    session.install("-e", ".", "pip")
    session.run("python", "matrix/generate.py")


@nox.session
def pins(session: nox.Session) -> None:
    """Lock the stacks in matrix/stacks anew."""
    session.install("-e", ".", "uv")
    session.run("python", "matrix/lock_pins.py")
