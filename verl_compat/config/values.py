"""Checks values: their types, those that the target rejects, ignores or reads differently, and bad pairs."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

from verl_compat.catalog import config_keys
from verl_compat.config.decisions import (
    ACTOR,
    LOOSELY_TYPED,
    MAX_MODEL_LEN,
    MEANINGS,
    MODEL,
    NEVER_NULL,
    ROLLOUT,
    UNREAD,
    VALUES,
)
from verl_compat.config.display import shown_value
from verl_compat.config.report import SettingError
from verl_compat.config.state import TranslationState
from verl_compat.config.tree import Flat, Opaque


def check_types(values: Flat) -> None:
    """Refuses values of the wrong type, and reads numbers and booleans that a loader left as text."""
    for key, value in values.items():
        types = _types(key) - {type(None)}
        if type(value) in types or value is None or isinstance(value, Opaque):
            continue
        if value == "???" or "$" in str(value)[:1000]:
            continue
        if not types and key in config_keys.sections() and key not in config_keys.all_keys() and value != {}:
            raise SettingError(key, f"{key} is a section of settings, so it cannot be {shown_value(key, value)}.")
        if key.rpartition(".")[2] in LOOSELY_TYPED or not types:
            continue
        if types == {bool}:
            values[key] = _boolean(key, value)
        elif types <= {int, float}:
            values[key] = _number(key, value)
        elif types == {dict} and not isinstance(value, dict):
            raise SettingError(key, f"{key} must be a mapping, not {shown_value(key, value)}.")
    for parent in sorted({key.rpartition(".")[0] for key in values}):
        types = _types(parent)
        if types and types <= {bool, int, float} and parent not in config_keys.sections():
            raise SettingError(parent, f"{parent} must be a single value, not a mapping.")


@lru_cache(4096)
def _types(key: str) -> frozenset[type]:
    return frozenset(map(type, config_keys.all_defaults(key)))


def _boolean(key: str, value: object) -> object:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if value not in (True, False):
        raise SettingError(key, f"{key} must be true or false, not {shown_value(key, value)}.")
    return value


def _number(key: str, value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    for number in (int, float):
        with suppress(TypeError, ValueError):
            return number(value) if isinstance(value, str) or hasattr(value, "__index__") else float(value)
    raise SettingError(key, f"{key} must be a number, not {shown_value(key, value)}.")


def drop_nulls(state: TranslationState) -> None:
    for key, value in state.given.items():
        is_refused = value is None and key.rpartition(".")[2] in NEVER_NULL and key not in state.explicit
        if is_refused and state.target.defaults.get(key) is not None:
            state.report(key, "invalid", f"cannot be null in verl {state.target.release}, and takes its default.")
            del state.values[key]


def check_values(state: TranslationState) -> None:
    _check_allowed(state)
    _check_meanings(state)
    _check_unread(state)
    _check_pairs(state)


def _check_allowed(state: TranslationState) -> None:
    target = state.target
    for decision in VALUES:
        value = state.value_among(decision.key, decision.values)
        if value is None or target.meets(decision.works):
            continue
        if decision.can_register and state.source and not state.source.meets(decision.works):
            continue  # The source lacks it too, so the project registers it.
        if (
            target.meets("0.7.0")
            and state.value("reward_model.use_reward_loop") is False
            and value in ("batch", "prime")
        ):
            continue  # Without the reward loop, 0.7.0 still looks in the old registry.
        text = f"cannot be {value} in verl {target.release}. {decision.advice}"
        can_replace = decision.instead is not None and state.is_readable(decision.key)
        state.report(decision.key, "invalid", text, lost=decision.lost or not can_replace)
        if can_replace:
            state.values[decision.key] = decision.instead


def _check_meanings(state: TranslationState) -> None:
    for decision in MEANINGS:
        value = state.value_among(decision.key, decision.values or (state.value(decision.key),))
        if value is None:
            continue
        if decision.key == MAX_MODEL_LEN and state.value(f"{ROLLOUT}.name") not in ("vllm", "???"):
            continue
        later = f"{decision.since}-"
        if state.source and state.source.meets(later) == state.target.meets(later):
            continue
        if decision.swaps and state.source and state.is_readable(decision.key):
            state.values[decision.key] = other = next(word for word in decision.values if word != value)
            state.report(decision.key, "meaning", f"is {value}, which verl {state.target.release} calls {other}.")
            continue
        advice = "Check the value." if state.source else "Give the release that it was written for as the source."
        word = shown_value(decision.key, value).strip("'")
        text = f"is {word}, whose meaning changed: from verl {decision.since}, {decision.how}. {advice}"
        state.meanings[state.report(decision.key, "meaning", text, lost=True)] = decision


def _check_unread(state: TranslationState) -> None:
    target = state.target
    for decision in UNREAD:
        key = decision.key
        unset = (None,) if target.defaults.get(key) is True else (None, False)
        is_set = key in state.values and state.value(key) not in unset and not state.is_default(key)
        if is_set and target.meets(decision.where):
            text = f"has no effect in verl {target.release}. {decision.advice}"
            is_moot = key.endswith("micro_batch_size") and state.value(f"{ACTOR}.use_dynamic_bsz") is True
            state.report(key, "inert", text, lost=decision.lost and not is_moot)


def _check_pairs(state: TranslationState) -> None:
    target = state.target
    padding = f"{MODEL}.use_remove_padding"
    if target.meets("engine fsdp -0.7.1") and state.value(padding) is False:
        text = f"is False, with which the engine workers of verl {target.release} compute wrong log-probs "
        text += "and give no error. Set it to True, or use the legacy workers."
        state.report(padding, "invalid", text, lost=True)
    actor, rollout = f"{ACTOR}.use_dynamic_bsz", f"{ROLLOUT}.log_prob_use_dynamic_bsz"
    differ = (state.value(actor), state.value(rollout)) in ((True, False), (False, True))
    if target.engine and {actor, rollout} <= state.values.keys() and differ:
        text = f"differs from {actor}, which the engine workers of verl {target.release} refuse."
        state.report(rollout, "invalid", f"{text} Set both alike.", lost=True)
