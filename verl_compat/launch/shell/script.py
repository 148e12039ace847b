"""Runs a launch script so that every Python in it loads `site/sitecustomize.py`."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from verl_compat.launch.shell.interception import SCRIPT

SUFFIXES = (".sh", ".bash")
_SITE = Path(__file__).with_name("site")
_WRAPPED = ("python", "python3", f"python3.{sys.version_info.minor}", "ray", "torchrun")
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")

_REPLACES_PYTHONPATH = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\bunset\s+PYTHONPATH\b")
_PASSES_OUR_PATH = re.compile(r"\bactivate\b|\bPATH=|/python[\d.]*\b|\b(?:uv|conda|poetry|pixi)\s+run\b")
_IGNORES_ENVIRONMENT = re.compile(r"\bpython[\d.]*\s+(?:-\w+\s+)*?-[a-z]*[IES][a-z]*\s")
_STARTS_ELSEWHERE = re.compile(
    r"(?!.*verl[-_]compat).*\b(ssh|docker|podman|singularity|apptainer|kubectl)\s.*\bpython[\d.]*\s.*"
    r"(?:-m\s+verl\.|actor_rollout_ref\.)"
)
_IN_BACKGROUND = re.compile(r"(?<![&>])&\s*$", re.MULTILINE)
#: How long a job in the background may take to start, after its script has ended.
_START_SECONDS = 10


class Outcome(NamedTuple):
    status: int
    saw_a_job: bool


def obstacles(script: str) -> Iterator[str]:
    """The lines after which a job would start unseen."""
    lines = [
        "" if line.lstrip().startswith("#") else line for line in Path(script).read_text("utf-8", "replace").split("\n")
    ]
    has_own_python = any(map(_PASSES_OUR_PATH.search, lines))
    for number, line in enumerate(lines, 1):
        if has_own_python and _REPLACES_PYTHONPATH.search(line):
            yield (
                f"{script}:{number}: The script replaces PYTHONPATH and chooses its own Python, so its jobs would "
                "start as they are. Keep the earlier value: PYTHONPATH=...:$PYTHONPATH."
            )
        if _IGNORES_ENVIRONMENT.search(line):
            yield f"{script}:{number}: With -I, -E or -S a job would start as it is. Leave that flag out."
        command = "".join(lines[number - 1 : next(n for n in range(number, len(lines) + 2) if _ends(lines, n))])
        if (match := _STARTS_ELSEWHERE.match(command)) and match.end(1) <= len(line):
            yield f"{script}:{number}: Through {match[1]} a job would start as it is. Write `verl-compat run` there."


def _ends(lines: list[str], number: int) -> bool:
    return number >= len(lines) or not lines[number - 1].endswith("\\")


def run(script: str, arguments: Sequence[str], options: Sequence[str]) -> Outcome:
    """`options` are those of `verl-compat run` for each job. Signals are passed on to the script."""
    with open(script, "rb") as file:
        starts_itself = file.read(2) == b"#!" and os.access(script, os.X_OK)
    command = [os.path.abspath(script)] if starts_itself else ["bash", "--", script]
    with tempfile.TemporaryDirectory(prefix="verl_compat_") as folder:
        _write_wrappers(Path(folder))
        seen = Path(folder, "seen")
        variables = {
            SCRIPT: json.dumps({"options": list(options), "seen": str(seen)}),
            "PATH": os.pathsep.join([folder, os.environ.get("PATH", os.defpath)]),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
        }
        # One that comes while the script starts would otherwise end us, and leave the script running.
        early: list[int] = []
        _on_signals(early.append)
        with subprocess.Popen([*command, *arguments], env={**os.environ, **variables}) as shell:
            _on_signals(shell.send_signal)
            for number in early:
                shell.send_signal(number)
        is_starting = not shell.returncode and _IN_BACKGROUND.search(Path(script).read_text("utf-8", "replace"))
        deadline = time.monotonic() + _START_SECONDS
        while is_starting and not seen.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        # As a shell reports a command that a signal ended.
        return Outcome(shell.returncode if shell.returncode >= 0 else 128 - shell.returncode, seen.exists())


def _on_signals(handle: Callable[[int], None]) -> None:
    for name in _SIGNALS:
        # What `nohup` ignores must stay ignored, for the script to inherit that.
        if signal.getsignal(number := getattr(signal, name)) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: handle(received))


def _write_wrappers(folder: Path) -> None:
    """Many scripts replace PYTHONPATH. These put our folder back."""
    for name in _WRAPPED:
        if program := shutil.which(name):
            path = f'export PYTHONPATH={shlex.quote(str(_SITE))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
            (folder / name).write_text(f'#!/bin/sh\n{path}\nexec {shlex.quote(os.path.abspath(program))} "$@"\n')
            (folder / name).chmod(0o755)
