"""Judges the settings of one job on each release, by translating them for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from verl_compat.catalog import KNOWN_RELEASES, config_keys
from verl_compat.check.findings import Finding, Releases, Source
from verl_compat.check.project import Job
from verl_compat.config.removals import is_other_backends
from verl_compat.config.report import Change
from verl_compat.config.schema import ASYNC_SECTIONS, Schema
from verl_compat.config.translation import run_job, schema_for
from verl_compat.config.tree import Flat, lineage
from verl_compat.config.verdicts import ALWAYS_READ, MEANINGS
from verl_compat.errors import ConfigError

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
_LEGACY_REWARD = ("custom_reward_function.", "reward_model.", "sandbox_fusion.")
#: These are converted together, so ``fix`` rewrites all of them or none.
_CORRECTION = "algorithm.rollout_"
_MOST_REFUSALS = 20
_BOTH = "`++` works on every release."
_NEVER = "No release has it. Check the spelling, or add a key of your own with `+`."


@dataclass(eq=False)
class Setting:
    key: str
    value: Any
    offset: int
    #: An override's ``+``, ``++``, ``~`` or nothing. None in YAML.
    prefix: str | None = None
    #: The value is written out in place; or, at least, nothing outside the file can change it.
    is_literal: bool = True
    is_fixed: bool = True
    statement_line: int = 0


@dataclass
class Launch:
    """The settings that reach one job."""

    settings: list[Setting]
    releases: Releases
    #: The primary config of verl's that is used or extended. None if the project's own may hold anything.
    config_name: str | None = None
    is_stock: bool = False
    #: Whether the entry point carries the old reward keys over, on the releases that can.
    migrates_reward: bool = False
    fully_async: bool = False
    #: More than one where a script chooses its backend as it runs. With None, the settings tell.
    backends: tuple[str | None, ...] = (None,)


class Rewrite(NamedTuple):
    """What certainly takes a setting's place: each override's prefix, key and value. Nothing, to delete it."""

    findings: list[Finding]
    settings: list[tuple[str, str, Any]]


class _Fault(NamedTuple):
    rule: str
    problem: str
    advice: str


@dataclass
class _Outcome:
    """What one release makes of the settings."""

    schema: Schema
    given: Flat
    changes: dict[str, list[Change]] = field(default_factory=dict)
    results: dict[str, Flat] = field(default_factory=dict)


def judge(source: Source, job: Job, launch: Launch) -> dict[Setting, Rewrite]:
    """Adds the findings to ``source``, and gives the rewrites that are certain."""
    launch = replace(launch, settings=[setting for setting in launch.settings if not _is_own(launch, setting)])
    releases = [release for release in reversed(KNOWN_RELEASES) if release in launch.releases]
    outcomes = [[_translate(launch, release, backend) for backend in launch.backends] for release in releases]
    rewrites, left = {}, []
    for setting in launch.settings:
        # What is said of a setting must hold under each backend that has it.
        views = [[o for o in some if not is_other_backends(setting.key, o.schema)] or some for some in outcomes]
        findings = _report(source, job, launch, setting, views)
        offers = [_rewritten(job, launch, setting, findings, outcome) for outcome in views[0] if findings]
        new = offers[0] if offers and offers.count(offers[0]) == len(offers) else None
        if new is not None and all(job.wants(source, finding) for finding in findings):
            rewrites[setting] = Rewrite(findings, new)
        if (findings and setting not in rewrites) or not setting.is_literal:
            left.append(setting)
    if job.target and any(setting.key.startswith(_CORRECTION) for setting in left):
        return {setting: new for setting, new in rewrites.items() if not setting.key.startswith(_CORRECTION)}
    return rewrites


def _is_own(launch: Launch, setting: Setting) -> bool:
    """Projects with an asynchronous trainer of their own copy its sections, and read them themselves."""
    is_added = setting.key.startswith(ASYNC_SECTIONS) and not (launch.config_name or "").startswith("fully_async")
    return is_added and (setting.prefix != "" or not launch.is_stock)


def _report(source: Source, job: Job, launch: Launch, setting: Setting, views: list[list[_Outcome]]) -> list[Finding]:
    """One finding for each kind of fault, with the advice of the newest release that has it."""
    found: dict[tuple[str, str], Finding] = {}
    for first, *others in views:
        agreed = [{fault.rule for fault in _faults(job, launch, setting, other)} for other in others]
        for rule, problem, advice in _faults(job, launch, setting, first):
            if all(rule in rules for rules in agreed):
                if (rule, problem) not in found:
                    place = setting.offset, rule, setting.key, (), f"`{setting.key}` {problem}"
                    found[rule, problem] = source.add(*place, advice, setting.statement_line)
                found[rule, problem].fails_on |= {first.schema.release}
    return list(found.values())


def _translate(launch: Launch, release: str, backend: str | None) -> _Outcome:
    given: Flat = {}
    for setting in launch.settings:
        # Set twice, it is most likely set in the two branches of an `if`.
        agrees = given.get(setting.key, setting.value) == setting.value
        given[setting.key] = setting.value if agrees else UNKNOWN
    name = launch.config_name or ("fully_async_ppo_trainer" if launch.fully_async else None)
    schema = schema_for(given, release, name)
    outcome = _Outcome(replace(schema, backend=backend or schema.backend), given)
    usable = dict(given)
    explicit = [setting.key for setting in launch.settings if setting.prefix is not None]
    for _ in range(_MOST_REFUSALS):
        try:
            done = run_job(dict(usable), None, outcome.schema, explicit=explicit)
        except ConfigError as error:
            # A wrong type, or two names of one setting. The message begins with the key.
            subject = str(error).replace("=", " ").partition(" ")[0]
            for key in [key for key in usable if subject in lineage(key)] or list(usable)[:1]:
                outcome.changes[key] = [Change(key, "invalid", str(error), lost=True)]
                del usable[key]
            continue
        for change in done.changes:
            outcome.changes.setdefault(change.key, []).append(change)
        for key, value in done.values.items():
            outcome.results.setdefault(done.origin(key), {})[key] = value
        break
    return outcome


def _faults(job: Job, launch: Launch, setting: Setting, outcome: _Outcome) -> Iterator[_Fault]:
    key = setting.key
    if key.endswith("._target_"):
        return
    changes = outcome.changes.get(key, [])
    for change in changes:
        if fault := _fault(job, launch, setting, outcome, change):
            yield fault
    result = outcome.results.get(key, {})
    if not changes and "${" in str(setting.value) and result.get(key, outcome.given[key]) != outcome.given[key]:
        has_fallback = "oc.select" in str(setting.value) and "${" not in str(result[key])
        if not has_fallback:
            yield _Fault("moved-key", "refers to a key that is missing", f"Write {result[key]}.")
    if key in result and setting.prefix is not None and not _takes_prefix(job, launch, setting, outcome.schema):
        if setting.prefix == "+":
            yield _Fault("override-prefix", "is already in the config, so Hydra refuses the `+`", _BOTH)
        elif _is_verls(key, outcome.schema):
            yield _Fault("override-prefix", "is not in the YAML, so Hydra needs a `+`", _BOTH)
        else:
            yield _Fault("override-prefix", "is not in the config, so Hydra refuses it", _NEVER)


def _fault(job: Job, launch: Launch, setting: Setting, outcome: _Outcome, change: Change) -> _Fault | None:
    key, schema = setting.key, outcome.schema
    rule, advice = _RULES.get(change.kind, "invalid-value"), change.message
    if change.kind == "meaning" and change.lost:
        rule = "changed-meaning"
        for meaning in MEANINGS:
            if meaning.key == key and meaning.how in change.message:
                since = KNOWN_RELEASES.index(meaning.since)
                if schema.meets(f"{meaning.since}-") and (job.releases | job.written_for) & set(KNOWN_RELEASES[:since]):
                    return _Fault(rule, _PROBLEMS[rule], f"From {meaning.since}, {meaning.how}.")
                return None
    if rule == "moved-key" and _is_legacy_reward(job, launch, setting, schema):
        if _is_migrated(launch, outcome, key) and job.target is None:
            return None
        rule = "inert-key"
    if not change.lost and _is_idle(job, launch, setting, schema, change):
        return None
    return _Fault(rule, _PROBLEMS[rule], advice)


def _is_legacy_reward(job: Job, launch: Launch, setting: Setting, schema: Schema) -> bool:
    """Whether this is an old reward key, on a release that still takes it without a word."""
    is_taken = setting.prefix is None or _takes_prefix(job, launch, setting, schema, is_known=True)
    return setting.key.startswith(_LEGACY_REWARD) and schema.meets("0.7.1-") and is_taken


def _is_migrated(launch: Launch, outcome: _Outcome, key: str) -> bool:
    # The migration copies the function's name even when that is null, and loading then fails.
    lacks_name = key.startswith("custom_reward_function.") and "custom_reward_function.name" not in outcome.given
    return launch.migrates_reward and outcome.schema.meets("0.7.1-0.8.0") and not lacks_name


def _is_idle(job: Job, launch: Launch, setting: Setting, schema: Schema, change: Change) -> bool:
    """Whether verl takes the setting without complaint, and would do the same without it."""
    key = setting.key
    if change.kind == "inert" and not change.to:
        return True
    if schema.field(key) or change.kind in ("invalid", "meaning"):
        return False
    if setting.prefix is not None and not _takes_prefix(job, launch, setting, schema, is_known=True):
        return False
    if change.kind == "removed" or setting.value is None:
        return True
    defaults = [default for _, _, default in config_keys.rows(key)]
    return bool(defaults) and setting.value in defaults and setting.prefix is None


def _takes_prefix(job: Job, launch: Launch, setting: Setting, schema: Schema, is_known: bool = False) -> bool:
    """Whether Hydra applies the override."""
    key = setting.key
    if setting.prefix == "+":
        is_unset = key not in schema.defaults or schema.default(key) in (None, "???")
        # The project's own config may be a copy of an older one.
        return is_unset or isinstance(setting.value, list | dict) or launch.config_name is None
    if setting.prefix == "++" or schema.declares(key):
        return True
    if not launch.is_stock:
        return not (is_known or _is_verls(key, schema)) or job.project.has_key(key)
    return key.partition(".")[0] not in config_keys.sections() or schema.backend not in ("fsdp", "megatron")


def _is_verls(key: str, schema: Schema) -> bool:
    field = schema.field(key)
    is_field = field is not None and schema.release in schema.releases_taking(*field)
    return is_field or key in config_keys.all_keys() or any(name in ALWAYS_READ for name in lineage(key))


def _rewritten(
    job: Job, launch: Launch, setting: Setting, findings: list[Finding], outcome: _Outcome
) -> list[tuple[str, str, Any]] | None:
    key, prefix = setting.key, setting.prefix
    if all(finding.advice == _BOTH for finding in findings) and job.target is None and prefix != "~":
        return [("++", key, setting.value)]
    if job.target is None or any(finding.advice == _NEVER for finding in findings):
        return None
    if is_other_backends(key, outcome.schema):
        return None  # as likely, the backend is chosen in a way that we do not see
    changes, result = outcome.changes.get(key, []), outcome.results.get(key, {})
    if any(change.lost for change in changes) or (prefix == "~" and not changes):
        return None
    if not result:
        # With another name of it set too, the two may be in different branches of the script.
        is_twin = any(name in outcome.given for change in changes for name in change.to)
        return [] if setting.is_fixed and (prefix is None or not is_twin or key.startswith(_CORRECTION)) else None
    is_renamed_only = all(value == outcome.given[key] for value in result.values())
    if not is_renamed_only and not (setting.is_literal and outcome.given[key] == setting.value):
        return None
    return [
        (_prefix(launch, setting, name, outcome.schema), name, setting.value if is_renamed_only else value)
        for name, value in result.items()
    ]


def _prefix(launch: Launch, setting: Setting, key: str, schema: Schema) -> str:
    if setting.prefix in ("++", "~"):
        return setting.prefix
    if schema.declares(key):
        return ""
    return "+" if launch.is_stock else "++"
