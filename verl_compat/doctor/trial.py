"""Really imports verl's modules, in a process of their own, since an import can crash or hang."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

_SECONDS = 600  # a cold import over a network file system takes minutes


class Trial(NamedTuple):
    #: For each module, None if it imported, or else why not.
    errors: dict[str, str | None]
    #: None if torch did not import.
    gpus: int | None


def try_imports(modules: list[str]) -> Trial:
    with TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        results.touch()
        # Our own search path, and not the current folder, so that the child finds the verl that we found.
        search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
        start = "import sys; del sys.path[0]; from verl_compat.doctor.trial import _child; _child(*sys.argv[1:])"
        try:
            child = subprocess.run(
                [sys.executable, "-c", start, results, *modules],
                env={**os.environ, "PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
            )
            ending = f"Python died with status {child.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"no end after {_SECONDS} s"
        found = dict(map(json.loads, results.read_text("utf-8").splitlines()))
    culprit = next((module for module in modules if module not in found), None)
    errors = {module: found.get(module, f"{ending} while importing {culprit}") for module in modules}
    return Trial(errors, found.get("gpus"))


def _child(results: str, *modules: str) -> None:
    with open(results, "w", buffering=1, encoding="utf-8") as file:
        for module in modules:
            try:
                import_module(module)
                outcome = None
            except Exception as error:
                outcome = " ".join(f"{type(error).__name__}: {error}".split())
            print(json.dumps([module, outcome]), file=file)
        if torch := sys.modules.get("torch"):
            print(json.dumps(["gpus", torch.cuda.device_count()]), file=file)
