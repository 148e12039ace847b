"""The steps of a translation, in order."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from typing import TYPE_CHECKING

from verl_compat.catalog import config_keys, parse_release
from verl_compat.catalog.maths import INSTALLED, SETTLED, SOURCE_KEY, parse_like
from verl_compat.config.conversions import IS, OLD_VETO, convert_settings, load_checkpoint_engine
from verl_compat.config.decisions import (
    ACTOR,
    CONVERTED,
    LIKE,
    OWN_SECTION,
    RISKY_DEFAULTS,
    ROLLOUT,
    SAME_DEFAULTS,
    VALUES,
    WORKERS,
    A,
)
from verl_compat.config.display import HIDDEN, cause_of, may_show, printable, shown_value
from verl_compat.config.dropped import changes_for_settings, is_unused_model
from verl_compat.config.features import keep_features
from verl_compat.config.interpolation import has_reference, referent, resolve
from verl_compat.config.moves import follow_references, home, move_settings, spellings
from verl_compat.config.removals import remove_settings, restore_class_names, take_class_names
from verl_compat.config.report import SettingError, Translation, announce_dropped
from verl_compat.config.schema import Schema
from verl_compat.config.state import TranslationState
from verl_compat.config.tree import Flat, Opaque, flatten, is_omegaconf, lineage, nest, overlaps, without_empty_sections
from verl_compat.config.typos import report_typo
from verl_compat.config.values import check_types, check_values, drop_nulls
from verl_compat.errors import ConfigError
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from omegaconf import DictConfig

#: verl's primary configs, with the backend that each fixes and whether it is fully async.
CONFIG_NAMES = {
    "ppo_trainer": (None, False),
    "ppo_megatron_trainer": ("megatron", False),
    "fully_async_ppo_trainer": (None, True),
    "fully_async_ppo_megatron_trainer": ("megatron", True),
}
_WORKER_SECTIONS = ("model.", "actor.", "ref.", "rollout.")


def translate(
    settings: object,
    *,
    source: str | None = None,
    target: str | None = None,
    strict: bool = True,
    pin_defaults: bool | None = False,
    config_name: str | None = None,
) -> Translation:
    """``settings``, written for verl ``source``, as verl ``target`` spells them.

    A DictConfig gives a DictConfig; a dict or a dataclass gives a dict. ``pin_defaults`` writes out the
    source's defaults where the target's differ, and None those that `build` would. ``config_name`` is the primary
    config that the settings are for; without it, their keys tell.

    A setting whose effect is dropped raises ConfigError, or warns if not ``strict``.
    """
    values = read_settings(settings)
    state = run_translation(values, source, schema_for(values, target, config_name), pin_defaults=pin_defaults)
    changes = changes_for_settings(state)
    announce_dropped(changes, strict)
    return Translation(to_omegaconf(nest(state.values)) if is_omegaconf(settings) else nest(state.values), changes)


def to_omegaconf(tree: dict[str, object], struct: bool = False) -> DictConfig:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.create(tree, flags={"struct": True} if struct else None)
    except OmegaConfBaseException as error:
        raise ConfigError(printable(f"{error.full_key} cannot be in a config: {cause_of(error)}")) from None


def read_settings(settings: object) -> Flat:
    values = flatten(settings)
    if str(values.get("actor._target_")).startswith("verl."):
        # What a worker is handed: the sections of actor_rollout_ref, at the top.
        nested = {f"{A}.{key}" if key.startswith(_WORKER_SECTIONS) else key: v for key, v in values.items()}
        return without_empty_sections(nested)
    return values


def schema_for(values: Mapping[str, object], target: str | None, config_name: str | None) -> Schema:
    name = (config_name or "ppo_trainer").removesuffix(".yaml")
    if name not in CONFIG_NAMES:
        raise ConfigError(f"{config_name!r} is not one of verl's configs. Choose from {', '.join(CONFIG_NAMES)}.")
    backend, fully_async = CONFIG_NAMES[name]
    return Schema(
        release=detect().release if target is None else parse_release(target),
        backend=backend or _backend(values),
        fully_async=fully_async,
        worker_impl=resolve(WORKERS, values),
        rollout_mode=resolve(f"{ROLLOUT}.mode", values),
    )


def _backend(values: Mapping[str, object]) -> str:
    for key in ("model_engine", f"{ACTOR}.strategy"):
        name = resolve(key, values)
        if isinstance(name, str) and name.isidentifier():
            return "fsdp" if name in ("dp", "fsdp", "fsdp2") else name
    # Scripts choose Megatron with --config-name, so only their keys tell.
    return "megatron" if sum(map(_vote_for_megatron, values)) > 0 else "fsdp"


@lru_cache(4096)
def _vote_for_megatron(key: str) -> int:
    variants = {variant for row in config_keys.rows(key) for variant in row[0]}
    return 1 if ".megatron." in key else ("megatron" in variants) - ("fsdp" in variants)


def run_translation(
    values: Flat,
    source: str | None,
    target: Schema,
    *,
    explicit: Collection[str] = (),
    pin_defaults: bool | None = False,
    defaults_of: str | None = None,
) -> TranslationState:
    """Translates ``values`` in place. The defaults are those of ``defaults_of``, or else of ``source``."""
    defaults_of = defaults_of or source
    if pin_defaults and defaults_of is None:
        raise ConfigError("Pinning defaults needs the source release, whose defaults they are.")
    opened = _open_sections(values)
    check_types(values)
    written_for, with_defaults = (
        None if release is None else replace(target, release=_parse_source(release), composed=None)
        for release in (source, defaults_of)
    )
    state = TranslationState(values, written_for, target, frozenset(explicit))
    class_names = take_class_names(state)
    drop_nulls(state)
    convert_settings(state)
    move_settings(state)
    keep_features(state)
    _check_own_section(state)
    remove_settings(state)
    load_checkpoint_engine(state)
    follow_references(state)
    check_values(state)
    _compare_defaults(state, with_defaults, pin_defaults)
    restore_class_names(state, class_names)
    _close_sections(state, opened)
    _sweep_once(state)
    place = {key: index for index, key in enumerate(state.given)}
    state.values = dict(sorted(state.values.items(), key=lambda item: place.get(state.origin(item[0]), len(place))))
    true = [c for c in state.changes if not any((c.key, key) in state.retracted for key in c.to)]
    true = [replace(c, lost=False) if c.lost and is_unused_model(state, c.key) else c for c in true]
    state.changes = sorted(dict.fromkeys(true), key=lambda change: place.get(change.key, len(place)))
    return state


def _parse_source(text: object) -> str:
    """Like `parse_release`, and 0.4.1 stands in for 0.4.0, whose few own keys have decisions."""
    return "0.4.1" if str(text).removeprefix("v") in ("0.4", "0.4.0") else parse_release(text)


def _parse_written_for(value: object) -> str:
    try:
        return INSTALLED if value == INSTALLED else _parse_source(value)
    except ConfigError as error:
        raise ConfigError(f"{SOURCE_KEY}: {error}") from None


def _parse_save_seconds(value: object) -> float:
    from verl_compat.cluster.watch import parse_save_seconds  # here, since it is slow to load

    return parse_save_seconds(value)


_PARSERS = {LIKE: parse_like, SOURCE_KEY: _parse_written_for, f"{OWN_SECTION}.save_seconds": _parse_save_seconds}


def _check_own_section(state: TranslationState) -> None:
    for key in [key for key in state.values if key.partition(".")[0] == OWN_SECTION and SETTLED not in lineage(key)]:
        value = state.value(key)
        if key == OWN_SECTION:
            if value and state.is_readable(key):
                text = f"{key} is a section of settings, so it cannot be {shown_value(LIKE, value)}. Set {LIKE}."
                raise SettingError(key, text)
        elif key not in _PARSERS:
            near = get_close_matches(key.partition(".")[2], [name.partition(".")[2] for name in _PARSERS], 1, 0.5)
            text = "is not one of verl_compat's keys."
            if near:
                report_typo(state, key, f"{text} Did you mean {OWN_SECTION}.{near[0]}?")
            else:
                state.report(key, "invalid", f"{text} They are {', '.join(_PARSERS)}.", lost=True)
        elif value is not None and state.is_readable(key):
            try:
                parsed = _PARSERS[key](value)
            except ConfigError as error:
                text = str(error) if may_show(key, value) else f"{key} cannot be {HIDDEN}."
                raise SettingError(key, text) from None
            if value == state.values[key]:  # A reference stays one.
                state.values[key] = parsed


def _open_sections(values: Flat) -> dict[str, Flat]:
    """Turns ``optim: ${mine}`` into a reference for each key of ``mine``, so that keys can move in and out."""
    opened: dict[str, Flat] = {}
    for section in [key for key in values if key in config_keys.sections()]:
        shared = referent(values[section], section)
        if not shared or shared.partition(".")[0] in config_keys.sections():
            continue
        inside = {section + key[len(shared) :]: f"${{{key}}}" for key in values if key.startswith(f"{shared}.")}
        if inside:
            opened[section] = {section: values.pop(section)} | inside
            values.update({key: value for key, value in inside.items() if key not in values})
    return opened


def _close_sections(state: TranslationState, opened: dict[str, Flat]) -> None:
    """Puts back each reference whose section came through unchanged, and lets no key overwrite another."""
    for section, before in opened.items():
        now = {key: value for key, value in state.values.items() if key.startswith(f"{section}.")}
        if now | {section: before[section]} == before:
            for key in now:
                del state.values[key]
            state.values[section] = before[section]
    for outer, key in overlaps(state.values) if state.origins else ():
        value = state.values.get(outer)
        is_ours = outer in state.origins or key in state.origins
        if not is_ours or key not in state.values or (value and value == state.target.defaults.get(outer)):
            continue
        if value in (None, {}):
            state.values.pop(outer, None)
        elif not (isinstance(value, Opaque) and value.deletes):
            text = f"cannot go to {key}, since {state.origin(outer)} is {shown_value(outer, value)}. Set it there."
            state.report(key, "invalid", text, lost=True)
            state.retract_move(key)
            del state.values[key]


def _sweep_once(state: TranslationState) -> None:
    """Hydra runs the product of all sweeps, so the copies of one refer to the first."""
    first: dict[str, str] = {}
    for key, value in state.values.items():
        is_sweep = isinstance(value, Opaque) and not value.deletes
        if is_sweep and first.setdefault(state.origin(key), key) != key:
            state.values[key] = f"${{{first[state.origin(key)]}}}"


def _compare_defaults(state: TranslationState, source: Schema | None, pin: bool | None) -> None:
    """With None for ``pin``, it pins all but the `RISKY_DEFAULTS`."""
    target = state.target
    if source is None or source.release == target.release:
        return
    before = ChainMap(state.given, source.defaults)  # type: ignore[arg-type]
    for key, default in source.defaults.items():
        new = home(key, target)
        if new not in target.defaults or target.defaults[new] == default or home(key, source) != key:
            continue
        if key in SAME_DEFAULTS or key in CONVERTED or key.endswith("._target_") or default == "???":
            continue
        if key == OLD_VETO and not state.value(IS):
            continue  # 0.6.0 vetoes only with importance sampling.
        names = spellings(key)
        if any(name in state.values for name in lineage(new)) or any(name.words for name in names):
            continue
        old_value, new_value = resolve(key, before), state.value(new)
        if old_value == new_value or has_reference(old_value) or has_reference(new_value):
            continue
        # A default may refer to a value of the user's.
        old, now = (
            repr(v) if v in (default, target.defaults[new]) else shown_value(key, v) for v in (old_value, new_value)
        )
        text = f"defaults to {old} in verl {source.release} and to {now} in {target.release}."
        allowed = all(target.meets(v.works) for v in VALUES if v.key == new and old_value in v.values)
        is_safe = all(target.meets(where) for end, where in RISKY_DEFAULTS.items() if key.endswith(end))
        if allowed and (is_safe if pin is None else pin):
            state.write(new, old_value, key)
            state.report(key, "default", f"{text} It is pinned to {old}.", to=(new,))
        else:
            state.report(key, "default", f"{text} The old value is not allowed there." if pin else text)
