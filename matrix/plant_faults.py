"""Plants faults in a copy of the core, one at a time, and lists those that the quick tests do not notice."""

from __future__ import annotations

import argparse
import os
import random
import resource
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from faults import Fault, faults_in

ROOT = Path(__file__).parents[1]
SURVIVORS = ROOT / ".cache" / "survivors.txt"
QUICK = "not verl and not cluster and not wheels"
#: Modules that decide what a job means and that load without verl, with the tests that should notice a fault.
TESTS = {
    "config/conversions.py": "config",
    "config/gpus.py": "config/test_*gpu*.py",
    "config/interpolation.py": "config",
    "config/moves.py": "config",
    "config/overrides.py": "config",
    "config/values.py": "config",
    "catalog/history.py": "catalog",
    "catalog/releases.py": "catalog",
    "cluster/environment.py": "cluster",
    "cluster/pinning.py": "cluster",
    "installed/choices.py": "installed",
    "weight_sync/lora.py": "weight_sync",
    "job_config/engines.py": "job_config",
    "installed/traits.py": "installed",
    "workers/batches.py": "workers",
    "trainer/base.py": "trainer/test_registry*.py",
    "trainer/session.py": "trainer/test_session*.py",
    "job_config/modes.py": "job_config trainer/test_settings.py trainer/test_registry*.py",
    "rollout/threads.py": "rollout/test_gate*.py",
    "rollout/layout.py": "rollout",
    "agent_loop/output.py": "agent_loop",
}


def passes(copy: Path, patterns: str) -> bool:
    """Whether these tests pass in the copy. A fault that makes them hang has been noticed."""
    tests = [path for pattern in patterns.split() for path in sorted((copy / "tests").glob(pattern))]
    # The property tests take longest, and most faults fail another test first.
    files = [file for path in tests for file in ([path] if path.is_file() else sorted(path.rglob("test_*.py")))]
    files.sort(key=lambda file: "hypothesis" in file.read_text("utf-8"))
    # A generous limit, or a busy machine would seem to kill faults.
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "--assert=plain", "--timeout=120", "-m", QUICK]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(copy), str(copy / "adapters")])}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return not subprocess.run(
        [*command, *files], cwd=copy, env=environment, capture_output=True, preexec_fn=_limit
    ).returncode


def _limit() -> None:
    """A fault can make a loop endless."""
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))


@cache
def require_passing(copy: Path, patterns: str) -> None:
    if not passes(copy, patterns):
        sys.exit(f"The tests in {patterns} fail with no fault planted, or there are none. Run `nox -s quick`.")


def survivors(copy: Path, module: str, faults: list[Fault]) -> list[Fault]:
    require_passing(copy, TESTS[module])
    file = copy / "verl_compat" / module
    source, alive = file.read_text("utf-8"), []
    for fault in faults:
        _write(file, fault.planted_in(source))
        if passes(copy, TESTS[module]):
            alive.append(fault)
    _write(file, source)
    return alive


def _write(file: Path, source: str) -> None:
    file.write_text(source, "utf-8")
    # Python would take old bytecode for fresh if the size and the second are the same.
    for stale in file.parent.glob(f"__pycache__/{file.stem}.*"):
        stale.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "prefixes", nargs="*", default=[""], help="only these modules, such as config/ or weight_sync/lora"
    )
    parser.add_argument("--count", type=int, default=8, help="faults for each module")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--again", action="store_true", help="plant only the faults that survived the last run")
    options = parser.parse_args()
    if not (modules := [module for module in TESTS if module.startswith(tuple(options.prefixes))]):
        parser.error(f"no module starts with that. Choose from {', '.join(TESTS)}")
    if options.again and not SURVIVORS.is_file():
        parser.error("--again needs an earlier run")
    earlier = SURVIVORS.read_text("utf-8").splitlines() if options.again else []
    planted, alive = 0, []
    with TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "__pycache__")))
        for module in modules:
            faults = list(faults_in((copy / "verl_compat" / module).read_text("utf-8")))
            random.Random(f"{options.seed} {module}").shuffle(faults)
            faults = [f for f in faults if f"{module}:{f}" in earlier] if options.again else faults[: options.count]
            if faults:
                lines = [f"{module}:{fault}" for fault in survivors(copy, module, faults)]
                print(f"{module}: {len(faults) - len(lines)} of {len(faults)} killed", *lines, sep="\n  ", flush=True)
                planted += len(faults)
                alive += lines
    SURVIVORS.parent.mkdir(exist_ok=True)
    SURVIVORS.write_text("".join(f"{line}\n" for line in alive), "utf-8")
    print(f"{planted} planted, {planted - len(alive)} killed, {len(alive)} survived")


if __name__ == "__main__":
    main()
