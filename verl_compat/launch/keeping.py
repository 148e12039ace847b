"""What `verl-compat run` does for `--keep`. A job's arguments were written for the kept verl, so they stay."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from verl_compat.catalog.maths import INSTALLED
from verl_compat.check.launch.configs import Program
from verl_compat.config.composition import OwnFolder, VerlFolder, compose
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed.detection import Installation, detect
from verl_compat.installed.packages import version_of
from verl_compat.installed.source import KEPT
from verl_compat.kept_verl import fit, folder, nodes
from verl_compat.launch import keep_command
from verl_compat.launch.command_line import Translated, configs_here
from verl_compat.launch.plan import Plan, plan, problems_with_maths

_NEIGHBOURS = {"vllm": "vLLM", "transformers": "transformers", "torch": "torch"}


def find(text: str) -> folder.Kept:
    return folder.locate(str(nodes.folder_here()) if text == nodes.SENT and KEPT in os.environ else text)


def enter(kept: folder.Kept, arguments: Sequence[str]) -> Installation:
    """Makes this process see the kept verl, and returns the installed one. Raises if the pair cannot work."""
    folder.use(kept.folder)
    advice = "`verl-compat doctor --keep`, with the same verl, prints the pip line."
    try:
        serving = fit.serving_verl()
    except UnavailableError as error:
        raise UnavailableError(f"{error} {advice}") from error
    # A script's other programs, such as one that prepares the data, need no server.
    uses_vllm = _settings(arguments).get(fit.ENGINE) == "vllm"
    if lacks := [lack.problem for lack in fit.lacks(kept.release, uses_vllm=uses_vllm)]:
        raise UnavailableError("\n".join([*lacks, advice]))
    # For reading the files of its recipes. The job itself is another process.
    sys.path.append(str(kept.folder))
    return serving


def advise(source: str, like: str | None, program: Program, arguments: Sequence[str], of_script: str | None) -> str:
    """What a refusal of `--from` says of `--keep`. `of_script` is that of the script that started this job, if any."""
    try:
        installed = fit.serving_verl().release
    except UnavailableError:
        return ""
    if not fit.can_serve(source, _settings(arguments)):
        return ""
    words = [*(["--like", like] if like and like != INSTALLED else ()), *["-m"] * program.is_module, program.name]
    places = [Path(), *([] if program.is_module else [Path(program.name)])]
    return of_script or keep_command.advice(source, installed, places, words, arguments)


def plan_kept(program: Program, arguments: Sequence[str], like: str | None, serving: Installation) -> Plan:
    """The catalog does not know a fork's keys, so only the job's own composed config can be judged."""
    own_keys = plan(program, arguments, None, like).job.own_keys | keys_of_fork(detect())
    problems = problems_with_maths(program, like)
    return Plan(Translated(list(arguments), [_what_it_gets(serving)], problems, own_keys=own_keys))


def keys_of_fork(kept: Installation) -> frozenset[str]:
    """Those that its YAML has and its nearest release lacks. It reads them, whatever that release would do."""
    keys: set[str] = set()
    for name in ("ppo_trainer", "ppo_megatron_trainer"):
        with suppress(ConfigError):
            own = compose((OwnFolder(kept.path / "trainer" / "config"),), name, ())
            keys |= own.values.keys() - compose((VerlFolder(kept.release),), name, ()).values.keys()
    return frozenset(keys)


def can_run(program: Program, arguments: Sequence[str], source: str, dropped_keys: Iterable[str]) -> bool:
    """For a job that `--from` refuses. A recipe may choose its servers in its YAML."""
    values: Mapping[str, object] = {}
    with suppress(ConfigError):
        values = configs_here().compose(program, arguments, Path.cwd(), source).composition.values
    return fit.can_serve(source, {**values, **_settings(arguments)}, dropped_keys)


def _settings(arguments: Sequence[str]) -> dict[str, str]:
    return keep_command.settings_in(" ".join(arguments))


def _what_it_gets(serving: Installation) -> str:
    kept = detect()
    new = [f"{name} {version}" for key, name in _NEIGHBOURS.items() if (version := version_of(key))]
    return (
        f"The job keeps verl {kept.version} in {kept.path.parent}. It gets {', '.join(new)} and the server of "
        f"verl {serving.version}. It does not get the training engines, features or fixes of {serving.version}."
    )
