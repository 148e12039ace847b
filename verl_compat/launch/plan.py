"""Chooses how a Python job starts: with its older release's contracts, or with its overrides translated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from omegaconf import OmegaConf

from verl_compat.catalog import KNOWN_RELEASES, span
from verl_compat.catalog.maths import INSTALLED, KEY, STABLE, Rule, describe_differences
from verl_compat.catalog.releases import read_ranges
from verl_compat.check.launch.configs import Program
from verl_compat.check.launch.jobs import only_run_reads
from verl_compat.config.composition import Composition
from verl_compat.config.decisions import OWN_SECTION
from verl_compat.config.tree import lineage, nest
from verl_compat.errors import ConfigError
from verl_compat.installed.detection import detect
from verl_compat.installed.source import ADAPTED, Source
from verl_compat.launch import obstacles, program_files
from verl_compat.launch.command_line import Translated, configs_here, settings_in, translate_arguments
from verl_compat.legacy_api import older_config

_MAIN, _OLDER_MAIN = "verl.trainer.main_ppo", "verl_compat.legacy_api.main_ppo"
# A project's loop acts on these, and verl's loop does not.
_ONLY_IN_OWN_LOOPS = {"data.sampler", "algorithm.filter_groups", "reward_model.overlong_buffer"}
_PLAIN = ("sync", "async", True, False)


class Plan(NamedTuple):
    job: Translated
    #: The release whose contracts the program gets.
    contracts: str | None = None


def written_for(program: Program, source: str | None) -> str | None:
    """The release whose maths the program expects. None for one that was written for verl_compat."""
    if source or program.is_verl:
        return source or INSTALLED
    return None if _files(program).imports_any("verl_compat") else INSTALLED


def plan(program: Program, arguments: Sequence[str], source: str | None, like: str | None) -> Plan:
    is_older = source and KNOWN_RELEASES.index(source) < KNOWN_RELEASES.index(detect().release)
    if not source or not is_older or (program.is_verl and program.name != _MAIN):
        return Plan(_translated(program, arguments, source, like))
    try:
        tree: Composition | None = configs_here().compose(program, arguments, Path.cwd(), source).composition
    except ConfigError:
        tree = None
    found = _assess(program, arguments, tree, source, like)
    if Source(source).can_be_adapted and _needs_older_trainer(program, arguments, found, tree, Source(source)):
        note = f"The program gets the trainer, workers and config of verl {source}, built on {detect().version}."
        return Plan(
            Translated(list(arguments), [note], found.obstacles, _OLDER_MAIN if program.is_verl else None), source
        )
    job = _translated(program, arguments, source, like)
    # verl would meet an import of its own job's files only once its workers have started.
    stops = [*found.stale_weights, *found.changed, *(found.failing_imports if program.is_verl else ())]
    job.problems.extend(dict.fromkeys(stops))
    if program.is_verl:
        job.changes.extend(obstacle for obstacle in found.obstacles if obstacle not in stops)
    if found.needs_contracts and found.changed:
        job.changes.append(
            f"The program uses parts of verl {source} that have changed, and those have adapters only from "
            f"{span(read_ranges(ADAPTED))} to 0.8.0 and later."
        )
    return Plan(job)


def _translated(program: Program, arguments: Sequence[str], source: str | None, like: str | None) -> Translated:
    module, script = (program.name, "") if program.is_module else (None, program.name)
    job = translate_arguments(module, arguments, source, script, like)
    job.problems.extend(problems_with_maths(program, like or source))
    return job


def problems_with_maths(program: Program, asked_for: str | None) -> list[str]:
    maths, release = asked_for or INSTALLED, detect().release
    differs = maths == STABLE or (maths != INSTALLED and describe_differences(maths, release))
    if differs and not program.is_verl and obstacles.drives_workers(_files(program)):
        return [
            f"The program calls verl's workers itself, so it would have the maths of {release} and not of {maths}. "
            f"Pass --like {INSTALLED} to accept that, or use verl_compat.Workers."
        ]
    return []


def _needs_older_trainer(
    program: Program, arguments: Sequence[str], found: obstacles.Assessment, tree: Composition | None, source: Source
) -> bool:
    """verl's own entry point gets it for the files that its settings name, and for what it alone would drop."""
    if not program.is_verl:
        return found.needs_contracts
    job = translate_arguments(program.name, arguments, source.release)
    values = {**(tree.values if tree else {}), **settings_in(arguments)}
    if tree is None or set(only_run_reads(values, program.name, detect().release)) - {OWN_SECTION}:
        return False
    # A sweep or a reference cannot be read here.
    config = OmegaConf.create(nest({key: values[key] for key in older_config.SWITCHES if values.get(key) in _PLAIN}))
    taken_over = older_config.taken_over(config, source) - _ONLY_IN_OWN_LOOPS
    is_kept = [not taken_over.isdisjoint(lineage(key)) for key in job.dropped_keys]
    return found.needs_contracts or (bool(is_kept) and all(is_kept))


def _assess(
    program: Program, arguments: Sequence[str], tree: Composition | None, source: str, like: str | None
) -> obstacles.Assessment:
    values = [*(word.partition("=")[2].strip("'\"") for word in arguments), *(tree.own_values.values() if tree else ())]
    has_own_config = bool(tree and tree.has_trainer and not tree.verl_files)
    # An older policy loss needs a division that the installed engine workers do not make by themselves.
    release, adding_up = detect().release, read_ranges(Rule.WHOLE_BATCH_POLICY_LOSS.value[0])
    is_installed = (like or settings_in(arguments).get(KEY)) in (INSTALLED, release)
    is_divided = not is_installed or source in adding_up or release not in adding_up
    files = _files(program, values)
    return obstacles.assess(files, source, release, has_own_config=has_own_config, divides_losses=is_divided)


def _files(program: Program, values: Iterable[object] = ()) -> program_files.ProgramFiles:
    entry = None if program.is_verl else configs_here().file_of(program, Path.cwd())
    entries = [*filter(None, [entry]), *program_files.plugged_in(values)]
    return program_files.reachable(entries, program.name.partition(".")[0] if program.is_module else "")
