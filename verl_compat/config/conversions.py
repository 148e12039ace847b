"""Settings whose values change along with their names. `decisions.CONVERTED` lists them."""

from __future__ import annotations

import math
from typing import Any

from verl_compat.adapter_paths import engine_module
from verl_compat.catalog.releases import REWARD_SECTION
from verl_compat.config.decisions import ACTOR, CORRECTION, REJECTION_LEVELS, ROLLOUT
from verl_compat.config.display import shown_value
from verl_compat.config.report import SettingError
from verl_compat.config.schema import Schema
from verl_compat.config.state import TranslationState

IS, IS_THRESHOLD = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold"
RS, RS_UPPER, RS_LOWER = (f"{CORRECTION}.rollout_rs{end}" for end in ("", "_threshold", "_threshold_lower"))
OLD_IS, OLD_LEVEL, OLD_MODE, OLD_UPPER, OLD_LOWER = (
    f"algorithm.rollout_is{end}" for end in ("", "_level", "_mode", "_threshold", "_threshold_lower")
)
OLD_VETO = "algorithm.rollout_is_veto_threshold"
_NEEDED = (OLD_IS, OLD_LEVEL, OLD_MODE, RS, RS_UPPER, RS_LOWER)

EXTERNAL_MODULES = "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES"


def convert_settings(state: TranslationState) -> None:
    _split_checkpoint_contents(state)
    _name_reward_manager_class(state)
    if (
        state.target.meets("0.6.0-")
        and state.values.get("trainer.profile_steps")
        and not state.value("global_profiler.tool")
    ):
        text = f"profiles nothing by itself in verl {state.target.release}. Set global_profiler.tool too."
        state.report("trainer.profile_steps", "meaning", text, lost=True)
    unreadable = [key for key in _NEEDED if key in state.values and not state.is_readable(key)]
    if not unreadable:
        _convert_correction(state)
    elif state.source is None or _generation(state.source) != _generation(state.target):
        for key in unreadable:
            text = f"may need another value in verl {state.target.release}. Write it out, to have it converted."
            state.report(key, "meaning", text, lost=True)


def _generation(schema: Schema) -> tuple[bool, bool]:
    return schema.meets("0.6.1-"), schema.meets("0.7.1-")


def _convert_correction(state: TranslationState) -> None:
    if state.target.meets("0.6.1-"):
        _importance_sampling_forward(state)
    else:
        _importance_sampling_back(state)
    if state.target.meets("0.7.1-"):
        _rejection_sampling_forward(state)
    elif state.target.meets("0.6.1-"):
        _rejection_sampling_back(state)
    if state.target.meets("0.6.0-0.7.1") and "_" in str(state.values.get(IS_THRESHOLD)).partition("$")[0]:
        text = f"takes two bounds only from verl 0.8.0. In {state.target.release}, see rollout_rs."
        state.report(IS_THRESHOLD, "invalid", text, lost=True)
        state.drop(IS_THRESHOLD)


def _set(state: TranslationState, key: str, value: object, because_of: str) -> None:
    """Writes ``key``, unless the user gave it another value under its new name."""
    if state.values.get(key) not in (None, value) and state.is_chosen(key):
        raise SettingError(
            state.origin(because_of),
            f"{state.origin(because_of)} asks for {key}={shown_value(key, value)}, "
            f"but {key}={shown_value(key, state.values[key])} is set too. Keep one of them.",
        )
    state.write(key, value, because_of)


def _split_checkpoint_contents(state: TranslationState) -> None:
    for role in (ACTOR, "critic"):
        key = f"{role}.checkpoint.contents"
        if key in state.values:
            parts = (f"{role}.checkpoint.save_contents", f"{role}.checkpoint.load_contents")
            contents = state.values.pop(key)
            for part in parts if contents is not None else ():
                _set(state, part, contents, key)
            state.report(key, "split", f"is {' and '.join(parts)} in verl {state.target.release}.", to=parts)


def _name_reward_manager_class(state: TranslationState) -> None:
    old, new = "reward_model.reward_loop_class_name", "reward.reward_manager.name"
    if state.target.meets(REWARD_SECTION) and state.values.get(old) is not None:
        _set(state, new, state.values.pop(old), old)
        state.report(old, "moved", f"is {new} in verl {state.target.release}.", to=(new,))
    by_path = state.values.get("reward.reward_manager.source") == "importlib"
    if state.target.meets("0.7.0") and by_path and new in state.values:
        _set(state, old, state.values[new], new)


def _importance_sampling_forward(state: TranslationState) -> None:
    """0.6.0 has a switch, a level and a mode, and does nothing at all without a threshold."""
    given = [key for key in (OLD_IS, OLD_LEVEL, OLD_MODE, OLD_LOWER) if key in state.values]
    if not given:
        return
    level, mode = state.value(OLD_LEVEL) or "token", state.value(OLD_MODE) or "truncate"
    upper, release = state.value(OLD_UPPER), state.target.release
    if not state.value(OLD_IS) or (upper is None and state.values.get(IS_THRESHOLD) is None):
        # Later releases veto tokens without importance sampling too, so the veto must not move there.
        for key in given + [OLD_VETO] * (OLD_VETO in state.values):
            text = f"does not exist in verl {release}. It did nothing without {OLD_IS} and {OLD_UPPER}."
            state.report(key, "removed", text, lost=key in state.explicit and not state.is_default(key))
            state.drop(key)
        return
    if state.target.meets("0.7.1-") and state.values.get(OLD_VETO, ...) is not None:
        text = f"is on by default in verl 0.6.0, and {release} has no veto. See {RS}."
        if OLD_VETO in state.values:
            state.report(OLD_VETO, "removed", text, lost=True)
            state.drop(OLD_VETO)
        else:
            state.report(OLD_VETO, "default", text)
    if level == "geometric":
        text = f"cannot be geometric in verl {release}, which weights by token or by sequence only."
        state.report(OLD_LEVEL, "invalid", f"{text} No weights are applied.", lost=True)
    else:
        _set(state, IS, level, OLD_IS)
    if mode == "mask":
        _set(state, RS, level, OLD_MODE)
        _set(state, RS_UPPER, upper, OLD_MODE)
        if state.values.get(OLD_LOWER) is not None:
            _set(state, RS_LOWER, state.values[OLD_LOWER], OLD_LOWER)
        text = f"is mask, which becomes {RS}. verl {release} also leaves masked tokens out of the loss's mean."
        state.report(OLD_MODE, "meaning", text, lost=True, to=(RS, RS_UPPER))
    for key in given:
        if not any(change.key == key for change in state.changes):
            state.report(key, "moved", f"is a part of {CORRECTION} in verl {release}.", to=(IS,))
        state.drop(key)


def _importance_sampling_back(state: TranslationState) -> None:
    if IS not in state.values or not state.target.meets("0.6.0"):
        return
    level = state.value(IS)
    _set(state, OLD_IS, level is not None, IS)
    if level is not None:
        _set(state, OLD_LEVEL, state.values[IS], IS)
        if IS_THRESHOLD not in state.values and OLD_UPPER not in state.values:
            state.write(OLD_UPPER, 2.0, IS)
    state.report(IS, "split", f"is {OLD_IS} and {OLD_LEVEL} in verl 0.6.0.", to=(OLD_IS, OLD_LEVEL))
    state.drop(IS)


def _rejection_sampling_forward(state: TranslationState) -> None:
    """The k1 levels bound the reciprocal of the ratio that the earlier levels bound."""
    level, release = state.value(RS), state.target.release
    if isinstance(level, str) and level in REJECTION_LEVELS:
        state.values[RS] = REJECTION_LEVELS[level]
        state.report(RS, "meaning", f"is {level}, which verl {release} calls {REJECTION_LEVELS[level]}.")
    if state.values.get(RS_LOWER) is None or state.values.get(RS_UPPER) is None:
        return  # A single bound stands for itself and its reciprocal on every release.
    lower, upper = _bound(state, RS_LOWER, state.value(RS_LOWER)), _bound(state, RS_UPPER, state.value(RS_UPPER))
    state.values[RS_UPPER] = bounds = f"{_reciprocal(upper)!r}_{_reciprocal(lower)!r}"
    for key in (RS_UPPER, RS_LOWER):
        text = f"is a part of {RS_UPPER}={bounds} in verl {release}, which bounds the reciprocal ratio."
        state.report(key, "meaning", text, to=(RS_UPPER,))
    state.drop(RS_LOWER)


def _rejection_sampling_back(state: TranslationState) -> None:
    level, bounds, release = state.value(RS), state.value(RS_UPPER), state.target.release
    old_level = next((old for old, new in REJECTION_LEVELS.items() if new == level), None)
    if old_level:
        state.values[RS] = old_level
        state.report(RS, "meaning", f"is {level}, which verl {release} calls {old_level}.")
    elif isinstance(level, str) and level not in REJECTION_LEVELS:
        for key in (RS, RS_UPPER):
            if key in state.values:
                word = shown_value(RS, level).strip("'")
                text = f"is dropped: verl {release} cannot reject by {word}. It takes {', '.join(REJECTION_LEVELS)}."
                state.report(key, "invalid", text, lost=True)
                state.drop(key)
        return
    if not isinstance(bounds, str):
        return
    lower, separator, upper = bounds.partition("_")
    if not separator:
        state.values[RS_UPPER] = _bound(state, RS_UPPER, bounds)
        return
    state.values[RS_UPPER] = _reciprocal(_bound(state, RS_UPPER, lower))
    _set(state, RS_LOWER, _reciprocal(_bound(state, RS_UPPER, upper)), RS_UPPER)
    text = f"bounds the reciprocal ratio. verl {release} bounds the ratio, with {RS_LOWER} as well."
    state.report(RS_UPPER, "meaning", text, to=(RS_UPPER, RS_LOWER))


def _bound(state: TranslationState, key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        origin = state.origin(key)
        raise SettingError(origin, f"{origin} must be written as a number, not {shown_value(key, value)}.") from None


def _reciprocal(bound: float) -> float:
    """The shortest number whose own reciprocal is ``bound``, so that the way back is exact."""
    if not bound or math.isinf(bound):
        return 0.0 if bound else math.inf
    rounded = (float(f"{1 / bound:.{digits}g}") for digits in range(1, 16))
    return next((number for number in rounded if 1 / number == bound), 1 / bound)


def load_checkpoint_engine(state: TranslationState) -> None:
    """Has a checkpoint engine's module imported in the way that the target offers. Runs after the moves."""
    target, native = state.target, f"{ROLLOUT}.checkpoint_engine"
    backend = f"{native if target.meets('0.7.1-') else 'checkpoint_engine'}.backend"
    key = f"{native if target.meets('0.8.0-') else 'checkpoint_engine'}.custom_backend_module"
    module = state.values.get(key)
    if ours := engine_module(state.values.get(backend), module):
        cause = key if module else backend
        state.write(key, ours, cause)
        state.report(cause, "moved", f"needs {key}={ours}, which loads the engine.", to=(key,))
    module, modules = state.values.get(key), state.values.get(EXTERNAL_MODULES)
    if target.meets("0.7.1") and isinstance(module, str) and module not in str(modules).split(","):
        from verl_compat.cluster.environment import join_modules  # here, since it is slow to load

        state.write(EXTERNAL_MODULES, join_modules(modules, module), key)
        state.report(key, "moved", f"is loaded through {EXTERNAL_MODULES} in verl 0.7.1.", to=(EXTERNAL_MODULES,))
