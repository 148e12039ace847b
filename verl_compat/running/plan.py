"""Chooses how a Python job starts: with its older release's contracts, or with its overrides translated."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from verl_compat.aliases.source import CARRIED, Source
from verl_compat.catalog import KNOWN_RELEASES, span
from verl_compat.catalog.releases import read_ranges
from verl_compat.check.launch.configs import Configs, Program
from verl_compat.config.composition import Composition
from verl_compat.detection import detect
from verl_compat.errors import ConfigError
from verl_compat.running import program_files, same_numbers, verdict
from verl_compat.running.command_line import Translated, translate_arguments


class Plan(NamedTuple):
    job: Translated
    #: The release whose contracts the program gets.
    contracts: str | None = None


def plan(program: Program, arguments: Sequence[str], source: str | None, like: str | None) -> Plan:
    found = _judged(program, arguments, source, like) if source and not program.is_verls else None
    maths = same_numbers.other_maths(source, like, arguments)
    if source and found and found.needs_contracts and Source(source).can_be_carried:
        note = f"The program gets the trainer, workers and config of verl {source}, built on {detect().version}."
        return Plan(Translated(list(arguments), [note, *maths], found.obstacles), source)
    module, script = (program.name, "") if program.is_module else (None, program.name)
    job = translate_arguments(module, arguments, source, script, like)
    job.changes.extend(maths)
    if found:
        job.losses.extend(found.stale_weights)
    if found and found.needs_contracts:
        job.changes.append(
            f"The program uses parts of verl {source} that have changed, and those are carried only from "
            f"{span(read_ranges(CARRIED))} to 0.8.0 and later. `verl-compat check --from {source}` lists them."
        )
    return Plan(job)


def _judged(program: Program, arguments: Sequence[str], source: str, like: str | None) -> verdict.Verdict | None:
    target, configs = detect().release, Configs(map(Path, sys.path))
    entry = configs.file_of(program, Path.cwd())
    if entry is None or KNOWN_RELEASES.index(source) >= KNOWN_RELEASES.index(target):
        return None
    # verl loads datasets and rewards by their paths.
    named = (Path(word.partition("=")[2].strip("'\"")) for word in arguments)
    entries = [entry, *(path for path in named if path.suffix == ".py")]
    files = program_files.reachable(entries, program.name.partition(".")[0] if program.is_module else "")
    try:
        tree: Composition | None = configs.compose(program, arguments, Path.cwd(), source).composition
    except ConfigError:
        tree = None
    has_own_config = bool(tree and tree.has_trainer and not tree.verl_files)
    return verdict.judge(files, source, target, has_own_config=has_own_config, like=bool(like))
