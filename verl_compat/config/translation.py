"""The steps of a translation, in order."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from verl_compat.catalog import config_keys, parse_release
from verl_compat.config.conversions import convert_settings, load_checkpoint_engine
from verl_compat.config.defaults import compare_defaults
from verl_compat.config.dropped import changes_for_settings
from verl_compat.config.features import keep_features
from verl_compat.config.interpolation import resolve
from verl_compat.config.moves import follow_references, move_settings
from verl_compat.config.own_keys import check_own_section, parse_source
from verl_compat.config.removals import remove_settings, restore_class_names, take_class_names
from verl_compat.config.report import Translation, announce_dropped
from verl_compat.config.schema import Schema
from verl_compat.config.sharing import close_sections, open_sections, sweep_once
from verl_compat.config.state import TranslationState
from verl_compat.config.switches import is_unused_model
from verl_compat.config.tree import Flat, flatten, is_omegaconf, nest, without_empty_sections
from verl_compat.config.values import check_types, check_values, drop_nulls
from verl_compat.config.verdicts import ACTOR, ROLLOUT, WORKERS, A
from verl_compat.detection import detect
from verl_compat.errors import ConfigError

#: verl's primary configs, with the backend that each fixes and whether it is fully async.
CONFIG_NAMES = {
    "ppo_trainer": (None, False),
    "ppo_megatron_trainer": ("megatron", False),
    "fully_async_ppo_trainer": (None, True),
    "fully_async_ppo_megatron_trainer": ("megatron", True),
}
_WORKER_SECTIONS = ("model.", "actor.", "ref.", "rollout.")


def translate(
    settings: Any,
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


def to_omegaconf(tree: dict[str, Any], struct: bool = False) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.create(tree, flags={"struct": True} if struct else None)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key} cannot be in a config: {str(error).splitlines()[0]}") from error


def read_settings(settings: Any) -> Flat:
    values = flatten(settings)
    if str(values.get("actor._target_")).startswith("verl."):
        # What a worker is handed: the sections of actor_rollout_ref, at the top.
        nested = {f"{A}.{key}" if key.startswith(_WORKER_SECTIONS) else key: v for key, v in values.items()}
        return without_empty_sections(nested)
    return values


def schema_for(values: Mapping[str, Any], target: str | None, config_name: str | None) -> Schema:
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


def _backend(values: Mapping[str, Any]) -> str:
    for key in ("model_engine", f"{ACTOR}.strategy"):
        name = resolve(key, values)
        if isinstance(name, str) and name.isidentifier():
            return "fsdp" if name in ("dp", "fsdp", "fsdp2") else name
    # Scripts choose Megatron with --config-name, so only their keys tell.
    votes = 0
    for key in values:
        variants = {variant for row in config_keys.rows(key) for variant in row[0]}
        if ".megatron." in key or ("megatron" in variants and "fsdp" not in variants):
            votes += 1
        elif "fsdp" in variants and "megatron" not in variants:
            votes -= 1
    return "megatron" if votes > 0 else "fsdp"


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
    opened = open_sections(values)
    check_types(values)
    written_for, with_defaults = (
        None if release is None else replace(target, release=parse_source(release), composed=None)
        for release in (source, defaults_of)
    )
    state = TranslationState(values, written_for, target, frozenset(explicit))
    class_names = take_class_names(state)
    drop_nulls(state)
    convert_settings(state)
    move_settings(state)
    keep_features(state)
    check_own_section(state)
    remove_settings(state)
    load_checkpoint_engine(state)
    follow_references(state)
    check_values(state)
    compare_defaults(state, with_defaults, pin_defaults)
    restore_class_names(state, class_names)
    close_sections(state, opened)
    sweep_once(state)
    place = {key: index for index, key in enumerate(state.given)}
    state.values = dict(sorted(state.values.items(), key=lambda item: place.get(state.origin(item[0]), len(place))))
    true = [c for c in state.changes if not any((c.key, key) in state.retracted for key in c.to)]
    true = [replace(c, lost=False) if c.lost and is_unused_model(state, c.key) else c for c in true]
    state.changes = sorted(dict.fromkeys(true), key=lambda change: place.get(change.key, len(place)))
    return state


run_job = run_translation  # its released name
