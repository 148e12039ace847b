"""Locks each stack in stacks/ into the pins that the package ships.

A stack in stacks/engines/ is named after the first release that it serves. Its lines that end in "# alone" are
pinned without their dependencies, which ask for CUDA.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from verl_compat.catalog.releases import DATA, pins_file
from wheels import MATRIX, TORCH, listed_releases

ALONE = "# alone"


def resolve(requirements: str, stack: Path, excluded: list[str], *options: str) -> str:
    with TemporaryDirectory() as scratch:
        excludes = Path(scratch, "excludes.txt")
        # torch keeps its plain pin. Locking it would bring in CUDA libraries that a CPU build has no use for.
        excludes.write_text("\n".join(["torch", *excluded]))
        command = ["uv", "pip", "compile", "-", str(stack), "--excludes", str(excludes), *options]
        command += ["--universal", "--python-version=3.10", "--no-header", "--no-annotate", "--quiet"]
        return subprocess.check_output(command, input=requirements, text=True)


def lock(stack: str, release: str) -> str:
    return resolve(f"verl=={release}", MATRIX / "stacks" / f"{stack}.in", [], "--no-emit-package=verl") + f"{TORCH}\n"


def lock_engines(stack: Path) -> str:
    """What the engines add to the pins of the release that the stack is named after."""
    alone = [line.removesuffix(ALONE).strip() for line in stack.read_text("utf-8").splitlines() if line.endswith(ALONE)]
    base = pins_file(stack.stem).read_text("utf-8")
    locked = resolve(base, stack, [line.partition("==")[0] for line in alone])
    known = {line.partition("==")[0] for line in base.splitlines()}
    added = [line for line in locked.splitlines() if line.partition("==")[0] not in known]
    return "\n".join(sorted([*added, *alone])) + "\n"


if __name__ == "__main__":
    if sys.argv[1:] != ["engines"]:
        newest = {stack: release for release, stack in listed_releases().items() if stack}
        for stack, release in newest.items():
            (DATA / "pins" / f"{stack}.txt").write_text(lock(stack, release), "utf-8")
    for engines in sorted((MATRIX / "stacks" / "engines").glob("*.in")):
        (DATA / "pins" / "engines" / f"{engines.stem}.txt").write_text(lock_engines(engines), "utf-8")
