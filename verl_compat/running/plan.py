"""Chooses how a Python job starts: with its older release's contracts, or with its overrides translated."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from omegaconf import OmegaConf

from verl_compat.aliases.source import CARRIED, Source
from verl_compat.catalog import KNOWN_RELEASES, span
from verl_compat.catalog.releases import read_ranges
from verl_compat.check.launch.configs import Configs, Program
from verl_compat.config.composition import Composition
from verl_compat.config.tree import lineage, nest
from verl_compat.detection import detect
from verl_compat.errors import ConfigError
from verl_compat.running import program_files, same_numbers, verdict
from verl_compat.running.command_line import Translated, settings_in, translate_arguments
from verl_compat.running.older import settings

_MAIN, _OLDER_MAIN = "verl.trainer.main_ppo", "verl_compat.running.older.main_ppo"
# A project's loop carries these out, and verl's loop does not.
_ONLY_IN_OWN_LOOPS = {"data.sampler", "algorithm.filter_groups", "reward_model.overlong_buffer"}
_PLAIN = ("sync", "async", True, False)


class Plan(NamedTuple):
    job: Translated
    #: The release whose contracts the program gets.
    contracts: str | None = None


def plan(program: Program, arguments: Sequence[str], source: str | None, like: str | None) -> Plan:
    is_older = source and KNOWN_RELEASES.index(source) < KNOWN_RELEASES.index(detect().release)
    if not source or not is_older or (program.is_verls and program.name != _MAIN):
        return Plan(_translated(program, arguments, source, like))
    configs = Configs(map(Path, sys.path))
    try:
        tree: Composition | None = configs.compose(program, arguments, Path.cwd(), source).composition
    except ConfigError:
        tree = None
    found = _judged(program, arguments, configs, tree, source, like)
    if Source(source).can_be_carried and _needs_older_trainer(program, arguments, found, tree, Source(source)):
        note = f"The program gets the trainer, workers and config of verl {source}, built on {detect().version}."
        notes = [note, *same_numbers.other_maths(source, like, arguments)]
        return Plan(
            Translated(list(arguments), notes, found.obstacles, _OLDER_MAIN if program.is_verls else None), source
        )
    job = _translated(program, arguments, source, like)
    job.losses.extend(found.stale_weights)
    if program.is_verls:
        # verl would meet these only once its workers have started.
        job.losses.extend(found.failing_imports)
        job.changes.extend(obstacle for obstacle in found.obstacles if obstacle not in found.failing_imports)
    if found.needs_contracts:
        job.changes.append(
            f"The program uses parts of verl {source} that have changed, and those are carried only from "
            f"{span(read_ranges(CARRIED))} to 0.8.0 and later. `verl-compat check --from {source}` lists them."
        )
    return Plan(job)


def _translated(program: Program, arguments: Sequence[str], source: str | None, like: str | None) -> Translated:
    module, script = (program.name, "") if program.is_module else (None, program.name)
    job = translate_arguments(module, arguments, source, script, like)
    job.changes.extend(same_numbers.other_maths(source, like, arguments))
    return job


def _needs_older_trainer(
    program: Program, arguments: Sequence[str], found: verdict.Verdict, tree: Composition | None, source: Source
) -> bool:
    """verl's own entry point gets it for the files that its settings name, and for what it alone would lose."""
    if not program.is_verls:
        return found.needs_contracts
    job = translate_arguments(program.name, arguments, source.release)
    if tree is None or job.module:
        return False
    values = {**tree.values, **settings_in(arguments)}
    # A sweep or a reference cannot be read here.
    config = OmegaConf.create(nest({key: values[key] for key in settings.SWITCHES if values.get(key) in _PLAIN}))
    taken_over = settings.taken_over(config, source) - _ONLY_IN_OWN_LOOPS
    is_kept = [not taken_over.isdisjoint(lineage(key)) for key in job.lost_keys]
    return found.needs_contracts or (bool(is_kept) and all(is_kept))


def _judged(
    program: Program,
    arguments: Sequence[str],
    configs: Configs,
    tree: Composition | None,
    source: str,
    like: str | None,
) -> verdict.Verdict:
    entry = None if program.is_verls else configs.file_of(program, Path.cwd())
    values = [*(word.partition("=")[2].strip("'\"") for word in arguments), *(tree.own_values.values() if tree else ())]
    entries = [*filter(None, [entry]), *program_files.plugged_in(values)]
    files = program_files.reachable(entries, program.name.partition(".")[0] if program.is_module else "")
    has_own_config = bool(tree and tree.has_trainer and not tree.verl_files)
    return verdict.judge(files, source, detect().release, has_own_config=has_own_config, like=bool(like))
