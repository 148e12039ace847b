"""Runs a launch script so that every Python in it loads `site/sitecustomize.py`."""

from __future__ import annotations

import fcntl
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from verl_compat.errors import ConfigError
from verl_compat.launch.shell import interception

_WRAPPED = ("python", "python3", f"python3.{sys.version_info.minor}", "ray", "torchrun")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
#: Only Linux tells this.
_NOEXEC = getattr(os, "ST_NOEXEC", 0)
#: How long we wait for a job in the background, after its script has ended.
_START_SECONDS = 10


class Outcome(NamedTuple):
    status: int
    saw_a_job: bool
    #: Something that the script started is still running, and may yet start a job.
    goes_on: bool


def run(script: str, arguments: Sequence[str], options: Sequence[str]) -> Outcome:
    """`options` are those of `verl-compat run` for each job. Signals are passed on to the script."""
    with open(script, "rb") as file:
        starts_itself = file.read(2) == b"#!" and os.access(script, os.X_OK)
    command = [os.path.abspath(script)] if starts_itself else ["bash", "--", script]
    signals = _caught_signals()
    folder = _folder_of_wrappers()
    seen, path = folder / "seen", os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])
    environment = {**os.environ, **interception.variables(options, str(seen)), "PATH": path}
    # All that the script starts holds this pipe open. Scripts use the low numbers themselves.
    running, low = os.pipe()
    held = fcntl.fcntl(low, fcntl.F_DUPFD, 100)
    os.close(low)
    try:
        try:
            shell = subprocess.Popen([*command, *arguments], env=environment, close_fds=False)
        except OSError as error:
            raise ConfigError(f"Cannot start {script!r}: {error.strerror}. Look at its #! line.") from error
        finally:
            os.close(held)
        _pass_on(signals, shell)
        deadline = time.monotonic() + _START_SECONDS * (not shell.returncode)
        while _is_held(running) and time.monotonic() < deadline and not seen.exists():
            if not signals.empty() and signals.get() != signal.SIGCHLD:
                break
        # As a shell reports a command that a signal ended.
        status = shell.returncode if shell.returncode >= 0 else 128 - shell.returncode
        return Outcome(status, seen.exists(), _is_held(running))
    finally:
        if _is_held(running):
            # bash remembers where `python` is, so the folder stays as long as a job in the background may start.
            _helper(["sh", "-c", 'cat; rm -r -- "$0"', str(folder)], running, start_new_session=True)
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _is_held(pipe: int) -> bool:
    return not select.select([pipe], [], [], 0.05)[0]


def _caught_signals() -> SimpleQueue[int]:
    signals: SimpleQueue[int] = SimpleQueue()
    # What `nohup` ignores must stay ignored, for the script to inherit that.
    for number in (signal.SIGCHLD, *(each for each in _SIGNALS if signal.getsignal(each) is not signal.SIG_IGN)):
        signal.signal(number, lambda received, _: signals.put(received))
    return signals


def _pass_on(signals: SimpleQueue[int], shell: subprocess.Popen[bytes]) -> None:
    """Until the shell ends. Ctrl-C reaches our whole process group, so the shell has it already.

    A signal does not say to whom it was sent. But one for the group also ends the witness.
    """
    while shell.poll() is None:
        with _helper(["cat"], subprocess.PIPE) as witness:
            while (number := signals.get()) == signal.SIGCHLD:
                if shell.poll() is not None:
                    return
            with suppress(subprocess.TimeoutExpired):
                witness.wait(0.2)
            if witness.returncode != -number:
                shell.send_signal(number)


def _helper(command: list[str], stdin: int, *, start_new_session: bool = False) -> subprocess.Popen[bytes]:
    quiet, environment = subprocess.DEVNULL, {"PATH": os.pathsep.join([os.defpath, os.environ.get("PATH", "")])}
    return subprocess.Popen(
        command, stdin=stdin, stdout=quiet, stderr=quiet, env=environment, start_new_session=start_new_session
    )


def _folder_of_wrappers() -> Path:
    """Many scripts replace PYTHONPATH. These put our folder back. Some disks are mounted so that nothing runs there."""
    places = (tempfile.gettempdir(), "/tmp", "/var/tmp", os.path.expanduser("~"))
    usable = (place for place in places if os.pathsep not in place and os.access(place, os.W_OK))
    if not (place := next((each for each in usable if not os.statvfs(each).f_flag & _NOEXEC), None)):
        raise ConfigError(f"No program can run in {', '.join(places)}. Set TMPDIR to a folder that is not noexec.")
    folder = Path(tempfile.mkdtemp(prefix="verl_compat_", dir=place))
    for name in _WRAPPED:
        if program := shutil.which(name):
            path = f'export PYTHONPATH={shlex.quote(interception.SITE)}"${{PYTHONPATH:+:$PYTHONPATH}}"'
            (folder / name).write_text(f'#!/bin/sh\n{path}\nexec {shlex.quote(os.path.abspath(program))} "$@"\n')
            (folder / name).chmod(0o700)
    return folder
