"""What in a launch script, or in those that it calls, would let a job start unseen or with other words."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from verl_compat.check.files import MAX_BYTES, kind_of
from verl_compat.check.findings import UnreadableError
from verl_compat.errors import ConfigError

_REPLACES_PYTHONPATH = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\b(?:unset|-u)\s+PYTHONPATH\b")
_PASSES_OUR_PATH = re.compile(r"\bactivate\b|\bPATH=|/python[\d.]*(?![\w./])|\b(?:uv|conda|poetry|pixi)\s+run\b")
_IGNORES_ENVIRONMENT = re.compile(r"\bpython[\d.]*\s+(?:-\w+\s+)*?-[a-z]*[IES][a-z]*\s")
_STARTS_ELSEWHERE = re.compile(
    r"(?!.*verl[-_]compat).*\b(ssh|docker|podman|singularity|apptainer|kubectl|pdsh|sudo|env -i)\s.*\bpython[\d.]*\s.*"
    r"(?:-m\s+verl\.|actor_rollout_ref\.)"
)
#: The folder in front of the name is often a variable, or `$(dirname "$0")`.
_CALLS = re.compile(
    r"""(?:^|[\s;&])(?:(?:source|\.|(?:ba)?sh)\s+(?:[^;&]{0,99}[)}]"?/|"?\$\w+"?/|["'])?|\./)([\w.][\w./-]*)"""
)


def is_shell(program: str) -> bool:
    """By the rule of `check`. Any other file is for Python, as with `python FILE`."""
    try:
        kind = kind_of(Path(program), _start_of(Path(program)))
    except UnreadableError:
        return False
    if kind not in ("shell", "python"):
        raise ConfigError(f"{program!r} is neither Python nor a shell script. Give the program that starts the job.")
    return kind == "shell"


def obstacles(script: str) -> Iterator[str]:
    texts = _with_those_called(Path(script))
    lines = {
        file: ["" if line.lstrip().startswith("#") else line for line in data.decode(errors="replace").split("\n")]
        for file, data in texts.items()
    }
    has_own_python = any(_PASSES_OUR_PATH.search(os.path.expandvars(line)) for each in lines.values() for line in each)
    for file, data in texts.items():
        if cause := _misread_by_shells(data):
            yield f"{file} has {cause}. Save it as plain UTF-8, with LF line ends."
        else:
            yield from (f"{file}:{number}: {problem}" for number, problem in _in_lines(lines[file], has_own_python))


def _start_of(file: Path) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read(MAX_BYTES)
    except OSError as error:
        raise ConfigError(f"Cannot read {str(file)!r}: {error.strerror}.") from error


def _with_those_called(script: Path) -> dict[Path, bytes]:
    texts, waiting = {}, [script]
    for file in waiting:
        texts[file] = _start_of(file)
        for line in texts[file].decode(errors="replace").splitlines():
            for name in () if line.lstrip().startswith("#") else _CALLS.findall(line):
                for called in map(Path, map(os.path.normpath, (name, file.parent / name))):
                    is_new = called not in waiting and os.path.isfile(called) and os.access(called, os.R_OK)
                    if is_new and (called.name.endswith(".env") or _is_script(called)):
                        waiting.append(called)
    return texts


def _is_script(file: Path) -> bool:
    try:
        return is_shell(str(file))
    except ConfigError:
        return False


def _misread_by_shells(data: bytes) -> str | None:
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:80]:
        return "a byte order mark or is in UTF-16, which a shell cannot read"
    if re.search(rb"\r(?:\n|\Z)", data):
        return "CRLF or CR line ends, and a shell would keep the carriage return in each last word"
    return None


def _in_lines(lines: list[str], has_own_python: bool) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        if has_own_python and _REPLACES_PYTHONPATH.search(line):
            problem = "The script replaces PYTHONPATH and chooses its own Python, so its jobs would start as they are."
            yield number, f"{problem} Keep the earlier value: PYTHONPATH=...:$PYTHONPATH."
        if _IGNORES_ENVIRONMENT.search(line):
            yield number, "With -I, -E or -S a job would start as it is. Leave that flag out."
        if number == 1 or not lines[number - 2].endswith("\\"):
            end = next((n for n in range(number, len(lines)) if not lines[n - 1].endswith("\\")), len(lines))
            if match := _STARTS_ELSEWHERE.match("".join(lines[number - 1 : end])):
                yield number, f"Through {match[1]} a job would start as it is. Write `verl-compat run` there."
