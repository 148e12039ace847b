"""Judges the settings of one job on each release, by translating them for it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from verl_compat.catalog import config_keys
from verl_compat.catalog.maths import SOURCE_KEY
from verl_compat.catalog.releases import in_order, read_ranges
from verl_compat.check.findings import Finding, Releases, Source
from verl_compat.check.launch.reads import project_reads
from verl_compat.check.project import REFERENCE, FileTask
from verl_compat.config.decisions import (
    ACTOR,
    ASYNC_SECTIONS,
    CHUNKED_PREFILL,
    LIKE,
    MULTI_TURN,
    OVERLONG,
    Meaning,
    is_always_read,
)
from verl_compat.config.interpolation import resolve
from verl_compat.config.removals import is_other_backends
from verl_compat.config.report import Change, SettingError
from verl_compat.config.schema import Schema
from verl_compat.config.state import TranslationState
from verl_compat.config.translation import CONFIG_NAMES, run_translation, schema_for
from verl_compat.config.tree import Flat, lineage
from verl_compat.config.typos import suggestion
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from verl_compat.config.composition import Composition

#: Translation leaves a reference to the environment alone, so it stands for any value that is not written out.
UNKNOWN = "${oc.env:UNKNOWN}"

_RULES = {"moved": "moved-key", "split": "moved-key", "removed": "removed-key", "inert": "inert-key"}
_PROBLEMS = {
    "moved-key": "has another name",
    "removed-key": "does not exist",
    "inert-key": "is accepted and not read",
    "invalid-value": "has a value that does not work",
    "changed-meaning": "means something else",
}
#: These are converted together, so ``fix`` rewrites all of them or none.
CORRECTION_KEYS = "algorithm.rollout_"
_MOST_REFUSALS = 20
BOTH = "`++` works on every release."


@dataclass(eq=False)
class Setting:
    key: str
    value: object
    offset: int
    #: An override's ``+``, ``++``, ``~`` or nothing. None in YAML.
    prefix: str | None = None
    #: The value is written out in place; or, at least, nothing outside the file can change it.
    is_literal: bool = True
    is_fixed: bool = True
    statement_line: int = 0
    #: An earlier override of the same job has added the key.
    is_added: bool = False


@dataclass
class Launch:
    """The settings that reach one job."""

    settings: list[Setting]
    releases: Releases
    #: The primary config of verl's that is used or extended. None if the project's own may hold anything.
    config_name: str | None = None
    #: Whether the entry point copies the old reward keys to the new ones, on the releases that can.
    migrates_reward: bool = False
    fully_async: bool = False
    #: What Hydra lays the overrides over, on the releases where that is known.
    compositions: Mapping[str, Composition] = field(default_factory=dict)
    may_rewrite: bool = True
    #: The project's own entry point.
    program: Path | None = None
    #: What the job's other files and its command line say of how these settings are read.
    around: Flat = field(default_factory=dict)


class Rewrite(NamedTuple):
    """What certainly takes a setting's place: each override's prefix, key and value. Nothing, to delete it."""

    findings: list[Finding]
    settings: list[tuple[str, str, object]]
    schema: Schema


class _Fault(NamedTuple):
    rule: str
    problem: str
    advice: str
    #: Writing `++` before the key is all that it takes.
    needs_plus: bool = False
    #: No release has the key, so nothing can take its place.
    is_unknown: bool = False


@dataclass
class _Outcome:
    """What one release makes of the settings."""

    schema: Schema
    given: Flat
    changes: dict[str, list[Change]] = field(default_factory=dict)
    results: dict[str, Flat] = field(default_factory=dict)
    meanings: dict[Change, Meaning] = field(default_factory=dict)


def judge(source: Source, task: FileTask, launch: Launch) -> dict[Setting, Rewrite]:
    """Adds the findings to ``source``, and gives the rewrites that are certain."""
    note_added(launch.settings)
    launch = replace(launch, settings=[setting for setting in launch.settings if not _is_own(launch, setting)])
    outcomes = [_translate(launch, release) for release in reversed(in_order(launch.releases))]
    rewrites, left = {}, []
    for setting in launch.settings:
        reported = _report(source, task, launch, setting, outcomes) if setting.offset >= 0 else {}
        findings = list(reported.values())
        new = (
            _rewritten(task, launch, setting, list(reported), outcomes[0]) if findings and launch.may_rewrite else None
        )
        if new is not None and all(finding.is_certain and task.wants(source, finding) for finding in findings):
            rewrites[setting] = Rewrite(findings, new, outcomes[0].schema)
        if (findings and setting not in rewrites) or not setting.is_literal:
            left.append(setting)
    if task.target and any(setting.key.startswith(CORRECTION_KEYS) for setting in left):
        rewrites = {setting: new for setting, new in rewrites.items() if not setting.key.startswith(CORRECTION_KEYS)}
    return with_their_references(source, task, launch.settings, rewrites)


def with_their_references(
    source: Source, task: FileTask, settings: list[Setting], rewrites: dict[Setting, Rewrite]
) -> dict[Setting, Rewrite]:
    """Less the keys that would leave a `${...}` behind, and the references whose key stays where it is."""
    written = Counter(re.findall(REFERENCE, source.text)) if rewrites else Counter()
    while True:
        refers = {setting: re.findall(REFERENCE, str(setting.value)) for setting in rewrites}
        left_behind = written - Counter(key for keys in refers.values() for key in keys)
        given = {setting.key for setting in settings}
        stay = {setting.key for setting in settings if setting not in rewrites}
        kept = {
            setting: rewrite
            for setting, rewrite in rewrites.items()
            if any(key == setting.key for _, key, _ in rewrite.settings)
            or not (setting.key in left_behind or task.project.refers_to(setting.key) - {source.path})
            if not any(key in stay or (key not in given and task.project.has_key(key)) for key in refers[setting])
        }
        if len(kept) == len(rewrites):
            return kept
        rewrites = kept


def note_added(settings: list[Setting]) -> None:
    added: set[str] = set()
    for setting in settings:
        setting.is_added = not added.isdisjoint(lineage(setting.key))
        if "+" in (setting.prefix or ""):
            added.add(setting.key)


def hydra_takes(setting: Setting, composition: Composition) -> bool:
    if setting.prefix == "+":
        is_unset = not composition.declares(setting.key) or (
            setting.key in composition.values and resolve(setting.key, composition.values) in (None, "???")
        )
        return is_unset or isinstance(setting.value, list | dict)
    return setting.prefix == "++" or setting.is_added or composition.declares(setting.key)


def _is_own(launch: Launch, setting: Setting) -> bool:
    """Projects with an asynchronous trainer of their own copy its sections, and read them themselves."""
    if not setting.key.startswith(ASYNC_SECTIONS):
        return False
    found = launch.compositions.values()
    names = [launch.config_name or "", *(name for composition in found for name in composition.verl_files)]
    return not any(name.startswith("fully_async") for name in names) and all(
        hydra_takes(setting, composition) for composition in found
    )


def _report(
    source: Source, task: FileTask, launch: Launch, setting: Setting, outcomes: list[_Outcome]
) -> dict[_Fault, Finding]:
    """One finding for each kind of fault, with the advice of the newest release that has it."""
    newest: dict[tuple[str, str], _Fault] = {}
    found: dict[_Fault, Finding] = {}
    for outcome in outcomes:
        for each in _faults(task, launch, setting, outcome):
            if (fault := newest.setdefault((each.rule, each.problem), each)) not in found:
                place = setting.offset, fault.rule, setting.key, (), f"`{setting.key}` {fault.problem}"
                found[fault] = source.add(*place, fault.advice, setting.statement_line)
            found[fault].fails_on |= {outcome.schema.release}
    for fault, finding in found.items():
        finding.is_certain = fault.rule == "override-prefix" or not _has_own_class(launch, setting.key)
    return found


def _class_of(launch: Launch, section: str) -> str:
    """The `_target_` that the project itself gives to a section."""
    key = f"{section}._target_"
    return str(launch.around.get(key) or next((c.own_values.get(key, "") for c in launch.compositions.values()), ""))


def _has_own_class(launch: Launch, key: str) -> bool:
    """Whether the key goes to a class of the project's, which may take it and read it."""
    classes = (_class_of(launch, section) for section in lineage(key))
    return any(name and not name.startswith("verl.") for name in classes)


def schema_of(composition: Composition, given: Flat, release: str) -> Schema:
    """The part of verl's config that the job stands on: its backend, its workers and whether it is fully async."""
    name = next((name for name in reversed(composition.verl_files) if name in CONFIG_NAMES), None)
    schema = schema_for({**composition.own_values, **given}, release, name)
    strategy = composition.values.get(f"{ACTOR}.strategy")
    is_verl = composition.verl_files and isinstance(strategy, str) and strategy.isidentifier()
    return replace(schema, backend=str(strategy).removesuffix("2")) if is_verl else schema


def _translate(launch: Launch, release: str) -> _Outcome:
    given: Flat = {setting.key: setting.value for setting in launch.settings}
    if composition := launch.compositions.get(release):
        outcome = _Outcome(schema_of(composition, given, release), given)
    else:
        name = launch.config_name or ("fully_async_ppo_trainer" if launch.fully_async else None)
        outcome = _Outcome(schema_for(launch.around | given, release, name), given)
    explicit = [setting.key for setting in launch.settings if setting.prefix is not None]
    done, refused = translate_all(given, outcome.schema, explicit)
    outcome.changes = {key: [Change(key, "invalid", cause, lost=True)] for key, cause in refused.items()}
    if done:
        outcome.meanings = done.meanings
        for change in done.changes:
            outcome.changes.setdefault(change.key, []).append(change)
        for key, value in done.values.items():
            outcome.results.setdefault(done.origin(key), {})[key] = value
    return outcome


def translate_all(
    given: Flat, schema: Schema, explicit: Collection[str]
) -> tuple[TranslationState | None, dict[str, str]]:
    """Goes on past the settings that translation refuses, and gives the cause of each. None if there are too many."""
    refused: dict[str, str] = {}
    for _ in range(_MOST_REFUSALS):
        usable = [key for key in given if key not in refused]
        try:
            return run_translation({key: given[key] for key in usable}, None, schema, explicit=explicit), refused
        except ConfigError as error:
            subject = error.key if isinstance(error, SettingError) else ""
            refused |= dict.fromkeys([key for key in usable if subject in lineage(key)] or usable[:1], str(error))
    return None, refused


def _faults(task: FileTask, launch: Launch, setting: Setting, outcome: _Outcome) -> Iterator[_Fault]:
    key = setting.key
    composition = launch.compositions.get(outcome.schema.release)
    if key.endswith("._target_") or (key == "model_engine" and composition and key in composition.own_values):
        return
    changes = outcome.changes.get(key, [])
    for change in changes:
        if fault := _fault(task, launch, setting, outcome, change):
            yield fault
    result = outcome.results.get(key, {})
    if not changes and "${" in str(setting.value) and result.get(key, outcome.given[key]) != outcome.given[key]:
        has_fallback = "oc.select" in str(setting.value) and "${" not in str(result[key])
        # One that verl no longer reads still has its value, until `fix` moves it.
        named = re.findall(REFERENCE, str(setting.value))
        is_kept = named and all(outcome.schema.default(name) is not None for name in named)
        if not has_fallback and (not is_kept or (task.target and any(name in outcome.given for name in named))):
            new_names = " and ".join(re.findall(REFERENCE, str(result[key]))) or "another key"
            yield _Fault("moved-key", "refers to a key that has another name", f"Refer to {new_names}.")
    if key in result and setting.prefix is not None and not _takes_prefix(task, launch, setting, outcome.schema):
        if setting.prefix == "+":
            yield _Fault("override-prefix", "is already in the config, so Hydra refuses the `+`", BOTH, needs_plus=True)
        elif _is_verl_key(key, outcome.schema):
            yield _Fault("override-prefix", "is not in the YAML, so Hydra needs a `+`", BOTH, needs_plus=True)
        else:
            advice = f"No release has it. {suggestion(key, outcome.schema)} Add a key of your own with `+`."
            yield _Fault("override-prefix", "is not in the config, so Hydra refuses it", advice, is_unknown=True)


def _fault(task: FileTask, launch: Launch, setting: Setting, outcome: _Outcome, change: Change) -> _Fault | None:
    key, schema = setting.key, outcome.schema
    rule, advice = _RULES.get(change.kind, "invalid-value"), change.message
    section, _, name = key.rpartition(".")
    added = _class_of(launch, section) if rule == "removed-key" and not schema.declares(section) else ""
    if schema.release in config_keys.releases_with_field(added.rpartition(".")[2], name):
        return None  # a section that the project adds, with a class of verl's that takes the key
    if key in (MULTI_TURN, CHUNKED_PREFILL) and not change.lost:
        # Neither is sure to do harm. The rows may name their loops, and a prefill changes no sample.
        has_names = key == MULTI_TURN and schema.meets("async") and task.project.mentions("agent_name")
        return None if has_names else _Fault("changed-meaning", "may have no effect", advice)
    is_recipes = key.startswith(OVERLONG) and change.kind == "inert" and change.to and not schema.meets("async")
    if is_recipes and project_reads(task.project, key, launch.program):
        return None
    if change.kind == "meaning" and change.lost:
        rule = "changed-meaning"
        if meaning := outcome.meanings.get(change):
            later = read_ranges(f"{meaning.since}-")
            is_changed = schema.release in later and not (task.releases | task.written_for) <= later
            return _Fault(rule, _PROBLEMS[rule], f"From {meaning.since}, {meaning.how}.") if is_changed else None
    if change.kind in ("invalid", "meaning") and setting.value != outcome.given[key]:
        return None  # a later override takes its place
    is_beside_new = change.to and all(name in outcome.given for name in change.to)
    if is_beside_new and _must_stay(task, launch, setting, schema):
        return None
    if rule == "moved-key" and schema.is_old_reward(key) and _is_taken(task, launch, setting, schema):
        if _is_migrated(launch, outcome, key) and task.target is None:
            return None
        rule = "inert-key"
    # A null that verl's config lacks is a value, such as an argument of the reward function.
    is_argument = setting.value is None and any(
        name not in config_keys.all_keys() for name in outcome.results.get(key, {}) if name != key
    )
    if not change.lost and not is_argument and _is_idle(task, launch, setting, schema, change):
        return None
    return _Fault(rule, _PROBLEMS[rule], advice)


def _must_stay(task: FileTask, launch: Launch, setting: Setting, schema: Schema) -> bool:
    """Whether the project's own code reads the key, or a script needs it, on a release that still lets it be set."""
    key = setting.key
    is_needed = setting.prefix is None and key in task.project.overridden and not schema.declares(key)
    can_stay = _is_taken(task, launch, setting, schema) and not schema.field(key)
    return can_stay and (is_needed or project_reads(task.project, key, launch.program))


def _is_migrated(launch: Launch, outcome: _Outcome, key: str) -> bool:
    # The migration copies the function's name even when that is null, and loading then fails.
    lacks_name = key.startswith("custom_reward_function.") and "custom_reward_function.name" not in outcome.given
    return launch.migrates_reward and outcome.schema.meets("0.7.1-0.8.0") and not lacks_name


def _is_idle(task: FileTask, launch: Launch, setting: Setting, schema: Schema, change: Change) -> bool:
    """Whether verl takes the setting without complaint, and would do the same without it."""
    key = setting.key
    if change.kind == "inert" and not change.to:
        return True
    if schema.field(key) or change.kind in ("invalid", "meaning"):
        return False
    if not _is_taken(task, launch, setting, schema):
        return False
    if change.kind == "removed" or setting.value is None:
        return True
    defaults = config_keys.all_defaults(key)
    return bool(defaults) and setting.value in defaults and setting.prefix is None


def _is_taken(task: FileTask, launch: Launch, setting: Setting, schema: Schema) -> bool:
    """Whether the setting certainly reaches the config."""
    return setting.prefix is None or _takes_prefix(task, launch, setting, schema, is_known=True)


def _takes_prefix(task: FileTask, launch: Launch, setting: Setting, schema: Schema, is_known: bool = False) -> bool:
    """Whether Hydra applies the override."""
    key = setting.key
    if composition := launch.compositions.get(schema.release):
        return hydra_takes(setting, composition) or not (composition.verl_files or is_known)
    if setting.prefix == "+":
        is_unset = key not in schema.defaults or schema.default(key) in (None, "???")
        # The project's own config may be a copy of an older one.
        return is_unset or isinstance(setting.value, list | dict) or launch.config_name is None
    if setting.prefix == "++" or setting.is_added or schema.declares(key):
        return True
    return not (is_known or _is_verl_key(key, schema)) or task.project.has_key(key)


def _is_verl_key(key: str, schema: Schema) -> bool:
    field = schema.field(key)
    is_field = field is not None and schema.release in schema.releases_taking(*field)
    is_read = key in (LIKE, SOURCE_KEY) or is_always_read(key)
    return is_field or is_read or key in config_keys.all_keys()


def _rewritten(
    task: FileTask, launch: Launch, setting: Setting, faults: list[_Fault], outcome: _Outcome
) -> list[tuple[str, str, object]] | None:
    key, prefix = setting.key, setting.prefix
    if all(fault.needs_plus for fault in faults) and task.target is None and prefix != "~":
        return [("++", key, setting.value)]
    if task.target is None or any(fault.is_unknown for fault in faults):
        return None
    if is_other_backends(key, outcome.schema):
        return None  # as likely, the backend is chosen in a way that we do not see
    changes, result = outcome.changes.get(key, []), outcome.results.get(key, {})
    if any(change.lost for change in changes) or (prefix == "~" and not changes):
        return None
    if prefix is None and key not in result and key in task.project.overridden and not outcome.schema.declares(key):
        return None  # Hydra would refuse the script, or its override would no longer count
    must_stay = key not in result and _must_stay(task, launch, setting, outcome.schema)
    if must_stay and (not result or key.startswith(CORRECTION_KEYS) or prefix == "~"):
        return None
    if not result:
        # With another name of it set too, the two may be in different branches of the script.
        is_twin = any(name in outcome.given for change in changes for name in change.to)
        return [] if setting.is_fixed and (prefix is None or not is_twin or key.startswith(CORRECTION_KEYS)) else None
    is_renamed_only = all(value == outcome.given[key] for value in result.values())
    if not is_renamed_only and not (setting.is_literal and outcome.given[key] == setting.value):
        return None
    return [(prefix or "", key, setting.value)] * must_stay + [
        (_prefix(launch, setting, name, outcome.schema), name, setting.value if is_renamed_only else value)
        for name, value in result.items()
    ]


def _prefix(launch: Launch, setting: Setting, key: str, schema: Schema) -> str:
    if setting.prefix in ("++", "~"):
        return setting.prefix
    composition = launch.compositions.get(schema.release)
    if (composition or schema).declares(key):
        return ""
    # The project's own files may come to have the key, when they are fixed too.
    return "+" if composition and not composition.own_values else "++"
