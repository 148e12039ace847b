"""Runs as each Python of a launch script starts, and starts it again through `verl-compat run` if it is a verl job."""

from __future__ import annotations

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from verl_compat.adapter_paths import PROJECTS
from verl_compat.errors import ConfigError

#: The options of `verl-compat run`, and the file to create when a job is seen, as JSON.
SCRIPT = "VERL_COMPAT_SCRIPT"
_PYTHON = re.compile(r"(?:.*/)?python[\d.]*")
_PACKAGES = "|".join(["verl", "verl_compat", *PROJECTS])
_IMPORTS_VERL = re.compile(rf"^\s*(?:from|import)\s+(?:{_PACKAGES})\b".encode(), re.MULTILINE)


def take_over() -> None:
    orders = json.loads(os.environ[SCRIPT])
    flags, program = split_python_command(sys.orig_argv[1:])
    if ours := _of_our_command(program):
        words = None
        if ours[0] == "run":
            _note_job(orders["seen"])
    elif _is_ray(program):
        # Ray's own processes are no jobs, and a cluster that the script starts outlives it.
        del os.environ[SCRIPT]
        words = _submitted(program, orders["options"])
    else:
        words = ["-m", "verl_compat", "run", *orders["options"], *program] if _is_job(program) else None
    if words:
        _note_job(orders["seen"])
        os.execv(sys.executable, [sys.executable, *flags, *words])


def _note_job(file: str) -> None:
    # A job in the background may start after the script has ended.
    with suppress(OSError):
        Path(file).touch()


def _of_our_command(program: list[str]) -> list[str]:
    """The arguments, if the program is `verl-compat` itself."""
    if program[:2] == ["-m", "verl_compat"]:
        return program[2:]
    return program[1:] if program and Path(program[0]).name == "verl-compat" else []


def split_python_command(words: list[str]) -> tuple[list[str], list[str]]:
    """The interpreter's flags, and `SCRIPT ...` or `-m MODULE ...`. With `-c` or standard input the second is empty."""
    place = 0
    while place < len(words) and words[place].startswith("-"):
        if match := re.fullmatch(r"-([bBdiOPqsuv]*)([cm])(.*)", words[place], re.DOTALL):
            flags = [*words[:place], *([f"-{match[1]}"] if match[1] else [])]
            return flags, ["-m", *filter(None, [match[3]]), *words[place + 1 :]] if match[2] == "m" else []
        if words[place] == "-":
            return words, []
        place += 2 if words[place] in ("-W", "-X") else 1
    return words[:place], words[place:]


def _is_ray(program: list[str]) -> bool:
    return program[:2] == ["-m", "ray.scripts.scripts"] or (bool(program) and Path(program[0]).name == "ray")


def _is_job(program: list[str]) -> bool:
    if program[:1] == ["-m"] and len(program) > 1:
        if program[1].partition(".")[0] in ("verl", "verl_compat"):
            return program[1].startswith("verl.")
        stem = program[1].replace(".", "/")
        files = [Path(root, name) for root in ("", *sys.path) for name in (f"{stem}.py", f"{stem}/__main__.py")]
    else:
        files = [Path(name) for name in program[:1]]
    text = next((file.read_bytes() for file in files if os.path.isfile(file)), b"")
    return bool(_IMPORTS_VERL.search(text)) or (b"hydra" in text and any("actor_rollout_ref." in w for w in program))


def _submitted(command: list[str], options: list[str]) -> list[str] | None:
    """`ray job submit`, with an entry point that goes through `verl-compat run` on the cluster."""
    if not any(command[place : place + 2] == ["job", "submit"] for place in range(len(command))) or "--help" in command:
        return None
    run = ["-m", "verl_compat", "run", *options]
    for place in range(command.index("--") + 1 if "--" in command else 1, len(command)):
        word, rest = command[place], command[place + 1 :]
        if word == "verl-compat" or rest[:2] == ["-m", "verl_compat"]:
            return command
        if _PYTHON.fullmatch(word) and (split := split_python_command(rest))[1]:
            return [*command[: place + 1], *split[0], *run, *split[1]]
        if Path(word).name in ("bash", "sh") and rest and rest[0].endswith((".sh", ".bash")):
            return [*command[:place], "python3", *run, *rest]
    raise ConfigError(
        "The entry point of `ray job submit` is neither `python ...` nor `bash SCRIPT.sh`, so its job cannot be "
        "translated. Write `verl-compat run` for the Python in it."
    )
