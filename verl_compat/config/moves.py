"""Writes each setting under the name that the target reads."""

from __future__ import annotations

from functools import lru_cache

from verl_compat.catalog import config_keys
from verl_compat.config.decisions import ACTOR, OVERLONG, PENALTY, REF, SPELLINGS, Spelling
from verl_compat.config.display import shown_value
from verl_compat.config.interpolation import has_reference, referent, repoint
from verl_compat.config.report import SettingError
from verl_compat.config.schema import Schema
from verl_compat.config.state import TranslationState
from verl_compat.config.tree import lineage

Names = tuple[Spelling, ...]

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


def move_settings(state: TranslationState) -> None:
    settings: dict[Names, list[Spelling]] = {}
    for key in state.values:
        if names := spellings(key):
            settings.setdefault(names, []).extend(name for name in names if name.key == key)
    for names, given in settings.items():
        _move(state, names, sorted(given, key=names.index))
    _pass_strategy_to_reference(state)


def follow_references(state: TranslationState) -> None:
    if "${" not in repr(state.values):
        return
    gone = dict(state.dropped)
    if state.source:
        unset = (key for key in state.source.defaults if key not in state.given)
        gone |= {key: state.source.default(key) for key in unset if not state.target.declares(home(key, state.target))}

    # Some keys move without having two names, and their section goes with them.
    went = {c.key: c.to[0] for c in state.changes if c.kind in ("moved", "split") and c.to and not spellings(c.key)}
    went = {old: new for old, new in went.items() if old not in state.values}
    went = {old: new for old, new in went.items() if state.values.get(new, ...) == state.given.get(old)}
    went |= {OVERLONG: PENALTY} if any(old.startswith(f"{OVERLONG}.") for old in went) else {}

    def new_name(key: str) -> str:
        return key if state.values.get(key) is not None else went.get(key) or home(key, state.target)

    for key, value in state.values.items():
        if value != state.target.defaults.get(key):
            state.values[key] = repoint(value, state.origin(key), key, new_name, gone)


def _move(state: TranslationState, names: Names, given: list[Spelling]) -> None:
    target = state.target
    live = homes(names, target)
    meant = [name for name in given if not _is_unset(state, name, names, given)]
    idle = [
        n for n in given if n not in meant or (_repeats_default(state, n) and not _follows_a_choice(state, n, live))
    ]
    if idle == given and all(_may_stay(state, name, live, beside_live=True) for name in given):
        return
    chosen = _choose(state, names, meant or given, live, must_agree=bool(meant))
    if not live and state.values[chosen.key] is not None:
        return  # The target has no such setting, which `removals.py` reports.
    if chosen.words and chosen not in live and state.value(chosen.key) not in (*chosen.words, None):
        return  # The same goes for a value that has no word there.
    written = tuple(name.key for name in live if _needs_value(state, name, chosen, given, live))
    for name in live:
        if name.key in written:
            state.write(name.key, _reworded(state, chosen, name), chosen.key)
    if written:
        _report(state, chosen, written)
    beside_live = any(name in live for name in given)
    for name in given:
        if not _may_stay(state, name, live, beside_live):
            _retire(state, name, live, reported=name == chosen and bool(written))


def _choose(
    state: TranslationState, names: Names, given: list[Spelling], live: list[Spelling], must_agree: bool
) -> Spelling:
    """The name whose value counts."""
    if not must_agree:
        read = homes(names, state.source) if state.source else live
        real = [name for name in given if state.values[name.key] is not None] or given
        return next((name for name in real if name in read), real[0])
    first = given[0]
    for other in given[1:]:
        if not (first in live and other in live) and not _agree(state, first, other):
            keys = sorted([first.key, other.key], key=[name.key for name in names].index)
            both = " and ".join(f"{state.origin(key)}={shown_value(key, state.values[key])}" for key in keys)
            text = f"{both} are the same setting with different values. Keep one of them."
            raise SettingError(state.origin(keys[0]), text)
    read = [name for name in given if name in live] or given
    return next((name for name in read if not _repeats_default(state, name)), read[0])


def _needs_value(
    state: TranslationState, name: Spelling, chosen: Spelling, given: list[Spelling], live: list[Spelling]
) -> bool:
    """Whether the value of ``chosen`` must be written to ``name``, which the target reads."""
    if name == chosen or (name in given and _agree(state, chosen, name)):
        return False
    if chosen not in live:
        return name in given or not _is_placeholder(chosen.key, state.values[chosen.key])
    if name not in given:
        return name.key.startswith(("reward_model.", "reward_manager."))  # 0.7.0 needs both.
    # The target derives this one from the other, and a stale copy's default would cut that link.
    return has_reference(state.target.defaults.get(name.key)) and _repeats_default(state, name)


def _may_stay(state: TranslationState, name: Spelling, live: list[Spelling], beside_live: bool) -> bool:
    if name in live:
        return True
    if state.target.is_stub(name.key):
        return state.values[name.key] is None
    if state.target.declares(name.key):
        return name.stays or beside_live
    return name.stays and state.target.is_free_form(name.key)


def _repeats_default(state: TranslationState, name: Spelling) -> bool:
    return name.key not in state.explicit and state.is_default(name.key)


def _follows_a_choice(state: TranslationState, name: Spelling, live: list[Spelling]) -> bool:
    """Whether its value is the default only by way of another setting, which the name that is read does not follow."""
    value, target = state.values[name.key], state.target
    refers = any(map(has_reference, config_keys.all_defaults(name.key)))
    is_derived = refers and value != target.default(name.key)
    unset = [other for other in live if other.key in target.defaults and other.key not in state.values]
    is_unread = unset == live and all(state.value(other.key) != value for other in live)
    return is_derived and is_unread and bool(live) and not has_reference(value)


def _agree(state: TranslationState, one: Spelling, other: Spelling) -> bool:
    value = _reworded(state, one, other) if one.words else state.value(one.key)
    return bool(value == state.value(other.key))


def _is_unset(state: TranslationState, name: Spelling, names: Names, given: list[Spelling]) -> bool:
    """Whether ``name`` is only there because a whole config was copied, with both names in it."""
    value = state.values[name.key]
    if value is None or referent(value, name.key) in [other.key for other in names]:
        return True
    if name.key in state.explicit:
        return False
    beside_another = any(_coexist(name, other) for other in given if other != name)
    return value in name.unset or (beside_another and state.is_copy and state.is_default(name.key))


def _coexist(one: Spelling, other: Spelling) -> bool:
    others = config_keys.releases_with(other.key)
    return not others or not others.isdisjoint(config_keys.releases_with(one.key))


def _is_placeholder(key: str, value: object) -> bool:
    """Whether ``value`` is the null of a name that has another, where null is not a value."""
    nullable = {name.key for name in spellings(key) if None in config_keys.all_defaults(name.key)}
    return value is None and nullable == {key}


def _reworded(state: TranslationState, old: Spelling, new: Spelling) -> object:
    value = state.value(old.key)
    return new.words[old.words.index(value)] if value in old.words else state.values[old.key]


def _report(state: TranslationState, chosen: Spelling, written: tuple[str, ...]) -> None:
    release, new = state.target.release, " and ".join(written)
    if state.target.declares(chosen.key) and not state.target.is_stub(chosen.key):
        state.report(chosen.key, "inert", f"is not what verl {release} reads here. It reads {new}.", to=written)
    else:
        state.report(chosen.key, "moved", f"is {new} in verl {release}.", to=written)


def _retire(state: TranslationState, name: Spelling, live: list[Spelling], reported: bool) -> None:
    del state.values[name.key]
    if not reported:
        to = tuple(other.key for other in live)
        text = f"is {' and '.join(to)} in verl {state.target.release}." if to else "is null, and is left out."
        state.report(name.key, "moved" if to else "removed", text, to=to)


def _pass_strategy_to_reference(state: TranslationState) -> None:
    """The reference policy follows the actor's strategy by default, but on 0.7.x its engine does not."""
    key, strategy = f"{REF}.fsdp_config.strategy", state.value(f"{REF}.strategy")
    if state.target.meets("engine fsdp -0.7.1") and state.value(key) != strategy:
        state.write(key, strategy, f"{ACTOR}.strategy")
        text = f"does not reach the reference policy's engine in verl {state.target.release}, which reads {key}."
        state.report(f"{ACTOR}.strategy", "inert", text, to=(key,))
