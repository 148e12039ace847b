"""Writes each setting under the name that the target reads."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from verl_compat.catalog import config_keys
from verl_compat.config.interpolation import has_reference, referent, repoint
from verl_compat.config.job import Job
from verl_compat.config.report import SettingError
from verl_compat.config.schema import Schema
from verl_compat.config.tree import lineage
from verl_compat.config.verdicts import ACTOR, REF, SPELLINGS, Spelling

Names = tuple[Spelling, ...]

# With fewer keys than this, the settings were written one by one, and each is meant.
_WHOLE_CONFIG = 100
_ROWS = {spelling.key: row for row in SPELLINGS for spelling in row}


@lru_cache(maxsize=4096)
def spellings(key: str) -> Names:
    """All the names of the setting ``key``, itself included. Empty if it has no other."""
    for section in lineage(key):
        if row := _ROWS.get(section):
            return tuple(name._replace(key=name.key + key[len(section) :]) for name in row)
    return ()


def homes(names: Names, schema: Schema) -> list[Spelling]:
    """The names that ``schema`` reads."""
    live = [name for name in names if schema.meets(name.live)]
    if schema.composed is not None and not any(schema.declares(name.key) for name in live):
        # A commit between two releases may have made the move already, or not yet.
        nearest = config_keys.defaults(schema.release)
        return [name for name in names if name.key in schema.defaults and name.key not in nearest] or live
    return live


def home(key: str, schema: Schema) -> str:
    """The one name for ``key`` that ``schema`` reads, or ``key`` if there is none."""
    live = [name.key for name in homes(spellings(key), schema)]
    return key if key in live or not live else live[0]


def move_settings(job: Job) -> None:
    settings: dict[Names, list[Spelling]] = {}
    for key in job.values:
        if names := spellings(key):
            settings.setdefault(names, []).extend(name for name in names if name.key == key)
    for names, given in settings.items():
        _move(job, names, given)
    _pass_strategy_to_reference(job)


def follow_references(job: Job) -> None:
    if "${" not in repr(job.values):
        return
    gone = dict(job.dropped)
    if job.source:
        unset = (key for key in job.source.defaults if key not in job.given)
        gone |= {key: job.source.default(key) for key in unset if not job.target.declares(home(key, job.target))}

    def new_name(key: str) -> str:
        return key if key in job.values and job.values[key] is not None else home(key, job.target)

    for key, value in job.values.items():
        if value != job.target.defaults.get(key):
            job.values[key] = repoint(value, job.origin(key), key, new_name, gone)


def _move(job: Job, names: Names, given: list[Spelling]) -> None:
    target = job.target
    live = homes(names, target)
    meant = [name for name in given if not _is_unset(job, name, names, given)]
    idle = [n for n in given if n not in meant or (_repeats_default(job, n) and not _follows_a_choice(job, n, live))]
    if idle == given and all(_may_stay(job, name, live, beside_live=True) for name in given):
        return
    chosen = _choose(job, names, meant or given, live, must_agree=bool(meant))
    if not live and job.values[chosen.key] is not None:
        return  # The target has no such setting, which `removals.py` reports.
    if chosen.words and chosen not in live and job.value(chosen.key) not in (*chosen.words, None):
        return  # The same goes for a value that has no word there.
    written = tuple(name.key for name in live if _needs_value(job, name, chosen, given, live))
    for name in live:
        if name.key in written:
            job.write(name.key, _reworded(job, chosen, name), chosen.key)
    if written:
        _report(job, chosen, written)
    beside_live = any(name in live for name in given)
    for name in given:
        if not _may_stay(job, name, live, beside_live):
            _retire(job, name, live, reported=name == chosen and bool(written))


def _choose(job: Job, names: Names, given: list[Spelling], live: list[Spelling], must_agree: bool) -> Spelling:
    """The name whose value counts."""
    if not must_agree:
        read = homes(names, job.source) if job.source else live
        real = [name for name in given if job.values[name.key] is not None] or given
        return next((name for name in real if name in read), real[0])
    first = given[0]
    for other in given[1:]:
        if not (first in live and other in live) and not _agree(job, first, other):
            raise SettingError(
                job.origin(first.key),
                f"{job.origin(first.key)}={job.values[first.key]!r} and {job.origin(other.key)}="
                f"{job.values[other.key]!r} are the same setting with different values. Keep one of them.",
            )
    read = [name for name in given if name in live] or given
    return next((name for name in read if not _repeats_default(job, name)), read[0])


def _needs_value(job: Job, name: Spelling, chosen: Spelling, given: list[Spelling], live: list[Spelling]) -> bool:
    """Whether the value of ``chosen`` must be written to ``name``, which the target reads."""
    if name == chosen or (name in given and _agree(job, chosen, name)):
        return False
    if chosen not in live:
        return name in given or not _is_placeholder(chosen.key, job.values[chosen.key])
    if name not in given:
        return name.key.startswith(("reward_model.", "reward_manager."))  # 0.7.0 needs both.
    # The target derives this one from the other, and a stale copy's default would cut that link.
    return has_reference(job.target.defaults.get(name.key)) and _repeats_default(job, name)


def _may_stay(job: Job, name: Spelling, live: list[Spelling], beside_live: bool) -> bool:
    if name in live:
        return True
    if job.target.is_stub(name.key):
        return job.values[name.key] is None
    if job.target.declares(name.key):
        return name.stays or beside_live
    return name.stays and job.target.is_free_form(name.key)


def _repeats_default(job: Job, name: Spelling) -> bool:
    return name.key not in job.explicit and job.is_default(name.key)


def _follows_a_choice(job: Job, name: Spelling, live: list[Spelling]) -> bool:
    """Whether its value is the default only by way of another setting, which the name that is read does not follow."""
    value, target = job.values[name.key], job.target
    refers = any(has_reference(default) for _, _, default in config_keys.rows(name.key))
    is_derived = refers and value != target.default(name.key)
    unset = [other for other in live if other.key in target.defaults and other.key not in job.values]
    is_unread = unset == live and all(job.value(other.key) != value for other in live)
    return is_derived and is_unread and bool(live) and not has_reference(value)


def _agree(job: Job, one: Spelling, other: Spelling) -> bool:
    value = _reworded(job, one, other) if one.words else job.value(one.key)
    return bool(value == job.value(other.key))


def _is_unset(job: Job, name: Spelling, names: Names, given: list[Spelling]) -> bool:
    """Whether ``name`` is only there because a whole config was copied, with both names in it."""
    value = job.values[name.key]
    if value is None or referent(value, name.key) in [other.key for other in names]:
        return True
    if name.key in job.explicit:
        return False
    beside_another = any(_coexist(name, other) for other in given if other != name)
    return value in name.unset or (beside_another and len(job.given) >= _WHOLE_CONFIG and job.is_default(name.key))


def _coexist(one: Spelling, other: Spelling) -> bool:
    others = config_keys.releases_with(other.key)
    return not others or not others.isdisjoint(config_keys.releases_with(one.key))


def _is_placeholder(key: str, value: Any) -> bool:
    """Whether ``value`` is the null of a name that has another, where null is not a value."""
    others = (name.key for name in spellings(key) if name.key != key)
    return (
        value is None
        and any(default is None for _, _, default in config_keys.rows(key))
        and all(default is not None for other in others for _, _, default in config_keys.rows(other))
    )


def _reworded(job: Job, old: Spelling, new: Spelling) -> Any:
    value = job.value(old.key)
    return new.words[old.words.index(value)] if value in old.words else job.values[old.key]


def _report(job: Job, chosen: Spelling, written: tuple[str, ...]) -> None:
    release, new = job.target.release, " and ".join(written)
    if job.target.declares(chosen.key) and not job.target.is_stub(chosen.key):
        job.report(chosen.key, "inert", f"is not what verl {release} reads here. It reads {new}.", to=written)
    else:
        job.report(chosen.key, "moved", f"is {new} in verl {release}.", to=written)


def _retire(job: Job, name: Spelling, live: list[Spelling], reported: bool) -> None:
    del job.values[name.key]
    if not reported:
        to = tuple(other.key for other in live)
        text = f"is {' and '.join(to)} in verl {job.target.release}." if to else "is null, and is left out."
        job.report(name.key, "moved" if to else "removed", text, to=to)


def _pass_strategy_to_reference(job: Job) -> None:
    """The reference policy follows the actor's strategy by default, but on 0.7.x its engine does not."""
    key, strategy = f"{REF}.fsdp_config.strategy", job.value(f"{REF}.strategy")
    if job.target.meets("engine fsdp -0.7.1") and job.value(key) != strategy:
        job.write(key, strategy, f"{ACTOR}.strategy")
        text = f"does not reach the reference policy's engine in verl {job.target.release}, which reads {key}."
        job.report(f"{ACTOR}.strategy", "inert", text, to=(key,))
