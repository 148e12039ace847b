"""Locks each stack in stacks/ into the pins that the package ships."""

from __future__ import annotations

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from verl_compat.catalog.releases import DATA
from wheels import MATRIX, TORCH, listed_releases


def lock(stack: str, release: str) -> str:
    # torch keeps its plain pin. Locking it would bring in CUDA libraries that a CPU build has no use for.
    with TemporaryDirectory() as scratch:
        excludes = Path(scratch, "excludes.txt")
        excludes.write_text("torch\n")
        command = ["uv", "pip", "compile", "-", str(MATRIX / "stacks" / f"{stack}.in"), "--excludes", str(excludes)]
        command += ["--universal", "--python-version=3.10", "--no-emit-package=verl", "--no-header", "--no-annotate"]
        locked = subprocess.check_output([*command, "--quiet"], input=f"verl=={release}", text=True)
    return f"{locked}{TORCH}\n"


if __name__ == "__main__":
    newest = {stack: release for release, stack in listed_releases().items() if stack}
    for stack, release in newest.items():
        (DATA / "pins" / f"{stack}.txt").write_text(lock(stack, release), "utf-8")
