"""Starts a helper that outlives this process, to give back what a killed job cannot."""

from __future__ import annotations

import os
import subprocess
import sys


def start_detached(module: str, *arguments: str, stdin: int = subprocess.DEVNULL) -> None:
    """Runs ``python -m module``. Ray kills a worker's children and its process group, so the helper is neither."""
    # A Ray worker gets py_modules on its path, and not in its environment.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    subprocess.run(
        # A shell gives a background command no input, unless it comes by another descriptor.
        ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", sys.executable, "-m", module, *arguments],
        stdin=stdin,
        # Whoever reads the job's output would wait for the helper too.
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": path},
        cwd="/",
        start_new_session=True,
        check=True,
    )
