"""Runs as each Python of a launch script starts, and starts it again through `verl-compat run` if it is a verl job."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from verl_compat.adapter_paths import PROJECTS
from verl_compat.errors import ConfigError

#: JSON: the options of `verl-compat run`, and the file to create when a job is seen. Below a job there is no file.
SCRIPT = "VERL_COMPAT_SCRIPT"
SITE = str(Path(__file__).with_name("site"))
_KEEP = "--keep="
# Spelled out, since each Python of the script would wait for the imports of its module.
_KEPT = "VERL_COMPAT_KEPT"
_PYTHON = re.compile(r"(?:.*/)?python[\d.]*")
_PACKAGES = ("verl", "verl_compat", *PROJECTS)
_SETTING = re.compile(r"(?:--[\w-]+=)?[+~]*(\w+\.[\w.]+)=")


def variables(options: Sequence[str], seen: str | None = None) -> dict[str, str]:
    """The environment under which each Python calls `take_over`."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != SITE]
    return {
        SCRIPT: json.dumps({"options": list(options), "seen": seen}),
        "PYTHONPATH": os.pathsep.join([SITE, *others] if any(others) else [SITE]),
    }


def take_over() -> None:
    orders = json.loads(os.environ[SCRIPT])
    options, seen = orders["options"], orders["seen"]
    flags, program = split_python_command(sys.orig_argv[1:])
    words = None
    if ours := _of_our_command(program):
        if not ours[0].startswith("verl_compat."):
            os.environ.pop(_KEPT, None)
        if ours[0] == "run":
            _note_job(seen)
    elif _is_ray(program):
        # Ray's own processes are no jobs, and a cluster that the script starts outlives it.
        del os.environ[SCRIPT]
        os.environ.pop(_KEPT, None)
        words = _submitted(program, options) if seen or has_verl_settings(program) else None
    elif not seen and not has_verl_settings(program):
        # A job starts many helpers of its own, such as Ray's workers.
        return
    elif _is_job(program, options):
        words = ["-m", "verl_compat", "run", *options, *program]
    else:
        sys.meta_path.insert(0, _UnseenJob(program, may_go_on="--allow-loss" in options))
    if words:
        _note_job(seen)
        os.execv(sys.executable, [sys.executable, *flags, *words])


class _UnseenJob:
    """An import hook for a Python that was taken for no job, as with `-c`, or with an import by a computed name."""

    def __init__(self, program: list[str], *, may_go_on: bool) -> None:
        self._name = " ".join(program[: 1 + (program[:1] == ["-m"])]) or "Python code with no file"
        self._may_go_on = may_go_on

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        has_settings = name == "verl" and has_verl_settings(sys.orig_argv)
        if self._name and (has_settings or name in ("verl.trainer.main_ppo", "verl.trainer.ppo.ray_trainer")):
            stops = has_settings and not self._may_go_on
            problem = f"{self._name!r} imports {name} in a way that was not foreseen, so nothing in it is translated."
            advice = "To train with it, write `verl-compat run FILE` for its `python`."
            print("verl-compat:", *["Not started."] * stops, problem, advice, file=sys.stderr, flush=True)
            self._name = ""
            if stops:
                os._exit(2)


def _note_job(file: str | None) -> None:
    # On another node there is no such folder.
    with suppress(OSError):
        if file:
            Path(file).touch()


def _of_our_command(program: list[str]) -> list[str]:
    """The arguments, if the program is `verl-compat` itself."""
    if program[:1] == ["-m"] and "".join(program[1:2]).partition(".")[0] == "verl_compat":
        return program[2:] if program[1] == "verl_compat" else program[1:]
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
        if words[place] == "--":
            return words[:place], words[place + 1 :]
        place += 2 if re.fullmatch(r"-[bBdiOPqsuv]*[WX]", words[place]) else 1
    return words[:place], words[place:]


def has_verl_settings(words: Sequence[str]) -> bool:
    """Whether a word sets a key that only verl has."""
    if not (keys := [match[1] for match in map(_SETTING.match, words) if match]):
        return False
    from verl_compat.check.launch.jobs import is_only_verl

    return any(map(is_only_verl, keys))


def _is_ray(program: list[str]) -> bool:
    return program[:2] == ["-m", "ray.scripts.scripts"] or (bool(program) and Path(program[0]).name == "ray")


def _is_job(program: list[str], options: list[str]) -> bool:
    """It imports verl, itself or through the project's other files, or gives verl's keys to Hydra."""
    from verl_compat.launch.program_files import reachable

    if program[:1] == ["-m"] and len(program) > 1:
        if program[1].partition(".")[0] == "verl":
            return "." in program[1]
        stem, folder = program[1].replace(".", "/"), os.getcwd()
        roots = ["", *sys.path, *filter(None, [_kept_in(options)])]
        files = [Path(root, name) for root in roots for name in (f"{stem}.py", f"{stem}/__main__.py")]
    else:
        files, folder = [Path(name) for name in program[:1]], os.path.dirname(os.path.realpath("".join(program[:1])))
    # Python adds this folder only after `sitecustomize`.
    sys.path.insert(0, folder)
    try:
        found = reachable([file for file in files if os.path.isfile(file)][:1])
    finally:
        del sys.path[0]
    return found.imports_any(*_PACKAGES) or (found.imports_any("hydra") and has_verl_settings(program))


def _kept_in(options: list[str]) -> str | None:
    return next((option.removeprefix(_KEEP) for option in options if option.startswith(_KEEP)), None)


def _submitted(command: list[str], options: list[str]) -> list[str] | None:
    """`ray job submit`, with an entry point that goes through `verl-compat run` on the cluster."""
    if not any(command[place : place + 2] == ["job", "submit"] for place in range(len(command))) or "--help" in command:
        return None
    given, run = command, ["-m", "verl_compat", "run", *options]
    if kept := _kept_in(options):
        from verl_compat.kept_verl.nodes import SENT

        run[run.index(_KEEP + kept)] = _KEEP + SENT
        command = ["-m", f"{__package__}.submit", kept, *command[1 + (command[0] == "-m") :]]
    for place in range(command.index("--") + 1 if "--" in command else command.index("submit"), len(command)):
        word, rest = command[place], command[place + 1 :]
        if word == "verl-compat" or rest[:2] == ["-m", "verl_compat"]:
            return given
        if _PYTHON.fullmatch(word) and (split := split_python_command(rest))[1]:
            return [*command[: place + 1], *split[0], *run, *split[1]]
        if Path(word).name in ("bash", "sh") and rest and not rest[0].startswith("-"):
            return [*command[:place], "python3", *run, *rest]
    raise ConfigError(
        "The entry point of `ray job submit` is neither `python ...` nor `bash SCRIPT.sh`, so its job cannot be "
        "translated. Write `verl-compat run` for the Python in it."
    )
