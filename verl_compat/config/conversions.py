"""Settings whose values change along with their names. `verdicts.CONVERTED` lists them."""

from __future__ import annotations

import math
from typing import Any

from verl_compat.catalog.generations import REWARD_SECTION
from verl_compat.cluster import environment
from verl_compat.config.job import Job
from verl_compat.config.report import SettingError
from verl_compat.config.schema import Schema
from verl_compat.config.verdicts import ACTOR, CORRECTION, REJECTION_LEVELS, ROLLOUT
from verl_compat.shipped import engine_module

IS, IS_THRESHOLD = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold"
RS, RS_UPPER, RS_LOWER = (f"{CORRECTION}.rollout_rs{end}" for end in ("", "_threshold", "_threshold_lower"))
OLD_IS, OLD_LEVEL, OLD_MODE, OLD_UPPER, OLD_LOWER = (
    f"algorithm.rollout_is{end}" for end in ("", "_level", "_mode", "_threshold", "_threshold_lower")
)
OLD_VETO = "algorithm.rollout_is_veto_threshold"
_NEEDED = (OLD_IS, OLD_LEVEL, OLD_MODE, RS, RS_UPPER, RS_LOWER)

EXTERNAL_MODULES = f"ray_kwargs.ray_init.runtime_env.env_vars.{environment.EXTERNAL_MODULES}"


def convert_settings(job: Job) -> None:
    _split_checkpoint_contents(job)
    _name_reward_manager_class(job)
    if job.target.meets("0.6.0-") and job.values.get("trainer.profile_steps") and not job.value("global_profiler.tool"):
        text = f"profiles nothing by itself in verl {job.target.release}. Set global_profiler.tool too."
        job.report("trainer.profile_steps", "meaning", text, lost=True)
    unreadable = [key for key in _NEEDED if key in job.values and not job.is_readable(key)]
    if not unreadable:
        _convert_correction(job)
    elif job.source is None or _generation(job.source) != _generation(job.target):
        for key in unreadable:
            text = f"may need another value in verl {job.target.release}. Write it out, to have it converted."
            job.report(key, "meaning", text, lost=True)


def _generation(schema: Schema) -> tuple[bool, bool]:
    return schema.meets("0.6.1-"), schema.meets("0.7.1-")


def _convert_correction(job: Job) -> None:
    if job.target.meets("0.6.1-"):
        _importance_sampling_forward(job)
    else:
        _importance_sampling_back(job)
    if job.target.meets("0.7.1-"):
        _rejection_sampling_forward(job)
    elif job.target.meets("0.6.1-"):
        _rejection_sampling_back(job)
    if job.target.meets("0.6.0-0.7.1") and "_" in str(job.values.get(IS_THRESHOLD)).partition("$")[0]:
        text = f"takes two bounds only from verl 0.8.0. In {job.target.release}, see rollout_rs."
        job.report(IS_THRESHOLD, "invalid", text, lost=True)
        job.drop(IS_THRESHOLD)


def _set(job: Job, key: str, value: Any, because_of: str) -> None:
    """Writes ``key``, unless the user gave it another value under its new name."""
    if job.values.get(key) not in (None, value) and (key in job.explicit or not job.is_default(key)):
        raise SettingError(
            job.origin(because_of),
            f"{job.origin(because_of)} asks for {key}={value!r}, but {key}={job.values[key]!r} is set too. "
            "Keep one of them.",
        )
    job.write(key, value, because_of)


def _split_checkpoint_contents(job: Job) -> None:
    for role in (ACTOR, "critic"):
        key = f"{role}.checkpoint.contents"
        if key in job.values:
            parts = (f"{role}.checkpoint.save_contents", f"{role}.checkpoint.load_contents")
            contents = job.values.pop(key)
            for part in parts if contents is not None else ():
                _set(job, part, contents, key)
            job.report(key, "split", f"is {' and '.join(parts)} in verl {job.target.release}.", to=parts)


def _name_reward_manager_class(job: Job) -> None:
    old, new = "reward_model.reward_loop_class_name", "reward.reward_manager.name"
    if job.target.meets(REWARD_SECTION) and job.values.get(old) is not None:
        _set(job, new, job.values.pop(old), old)
        job.report(old, "moved", f"is {new} in verl {job.target.release}.", to=(new,))
    by_path = job.values.get("reward.reward_manager.source") == "importlib"
    if job.target.meets("0.7.0") and by_path and new in job.values:
        _set(job, old, job.values[new], new)


def _importance_sampling_forward(job: Job) -> None:
    """0.6.0 has a switch, a level and a mode, and does nothing at all without a threshold."""
    given = [key for key in (OLD_IS, OLD_LEVEL, OLD_MODE, OLD_LOWER) if key in job.values]
    if not given:
        return
    level, mode = job.value(OLD_LEVEL) or "token", job.value(OLD_MODE) or "truncate"
    upper, release = job.value(OLD_UPPER), job.target.release
    if not job.value(OLD_IS) or (upper is None and job.values.get(IS_THRESHOLD) is None):
        for key in given:
            text = f"does not exist in verl {release}. It did nothing without {OLD_IS} and {OLD_UPPER}."
            job.report(key, "removed", text, lost=key in job.explicit and not job.is_default(key))
            job.drop(key)
        return
    if job.target.meets("0.7.1-") and job.values.get(OLD_VETO, ...) is not None:
        text = f"is on by default in verl 0.6.0, and {release} has no veto. See {RS}."
        if OLD_VETO in job.values:
            job.report(OLD_VETO, "removed", text, lost=True)
            job.drop(OLD_VETO)
        else:
            job.report(OLD_VETO, "default", text)
    if level == "geometric":
        text = f"cannot be geometric in verl {release}, which weights by token or by sequence only."
        job.report(OLD_LEVEL, "invalid", f"{text} No weights are applied.", lost=True)
    else:
        _set(job, IS, level, OLD_IS)
    if mode == "mask":
        _set(job, RS, level, OLD_MODE)
        _set(job, RS_UPPER, upper, OLD_MODE)
        if job.values.get(OLD_LOWER) is not None:
            _set(job, RS_LOWER, job.values[OLD_LOWER], OLD_LOWER)
        text = f"is mask, which becomes {RS}. verl {release} also leaves masked tokens out of the loss's mean."
        job.report(OLD_MODE, "meaning", text, lost=True, to=(RS, RS_UPPER))
    for key in given:
        if not any(change.key == key for change in job.changes):
            job.report(key, "moved", f"is a part of {CORRECTION} in verl {release}.", to=(IS,))
        job.drop(key)


def _importance_sampling_back(job: Job) -> None:
    if IS not in job.values or not job.target.meets("0.6.0"):
        return
    level = job.value(IS)
    _set(job, OLD_IS, level is not None, IS)
    if level is not None:
        _set(job, OLD_LEVEL, job.values[IS], IS)
        if IS_THRESHOLD not in job.values and OLD_UPPER not in job.values:
            job.write(OLD_UPPER, 2.0, IS)
    job.report(IS, "split", f"is {OLD_IS} and {OLD_LEVEL} in verl 0.6.0.", to=(OLD_IS, OLD_LEVEL))
    job.drop(IS)


def _rejection_sampling_forward(job: Job) -> None:
    """The k1 levels bound the reciprocal of the ratio that the earlier levels bound."""
    level, release = job.value(RS), job.target.release
    if isinstance(level, str) and level in REJECTION_LEVELS:
        job.values[RS] = REJECTION_LEVELS[level]
        job.report(RS, "meaning", f"is {level}, which verl {release} calls {REJECTION_LEVELS[level]}.")
    if job.values.get(RS_LOWER) is None or job.values.get(RS_UPPER) is None:
        return  # A single bound stands for itself and its reciprocal on every release.
    lower, upper = _bound(job, RS_LOWER, job.value(RS_LOWER)), _bound(job, RS_UPPER, job.value(RS_UPPER))
    job.values[RS_UPPER] = bounds = f"{_reciprocal(upper)!r}_{_reciprocal(lower)!r}"
    for key in (RS_UPPER, RS_LOWER):
        text = f"is a part of {RS_UPPER}={bounds} in verl {release}, which bounds the reciprocal ratio."
        job.report(key, "meaning", text, to=(RS_UPPER,))
    job.drop(RS_LOWER)


def _rejection_sampling_back(job: Job) -> None:
    level, bounds, release = job.value(RS), job.value(RS_UPPER), job.target.release
    old_level = next((old for old, new in REJECTION_LEVELS.items() if new == level), None)
    if old_level:
        job.values[RS] = old_level
        job.report(RS, "meaning", f"is {level}, which verl {release} calls {old_level}.")
    elif isinstance(level, str) and level not in REJECTION_LEVELS:
        for key in (RS, RS_UPPER):
            if key in job.values:
                text = (
                    f"is lost: verl {release} cannot reject by {level}. It takes {', '.join(REJECTION_LEVELS)}."
                )
                job.report(key, "invalid", text, lost=True)
                job.drop(key)
        return
    if not isinstance(bounds, str):
        return
    lower, separator, upper = bounds.partition("_")
    if not separator:
        job.values[RS_UPPER] = _bound(job, RS_UPPER, bounds)
        return
    job.values[RS_UPPER] = _reciprocal(_bound(job, RS_UPPER, lower))
    _set(job, RS_LOWER, _reciprocal(_bound(job, RS_UPPER, upper)), RS_UPPER)
    text = f"bounds the reciprocal ratio. verl {release} bounds the ratio, with {RS_LOWER} as well."
    job.report(RS_UPPER, "meaning", text, to=(RS_UPPER, RS_LOWER))


def _bound(job: Job, key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        origin = job.origin(key)
        raise SettingError(origin, f"{origin} must be written as a number, not {value!r}.") from None


def _reciprocal(bound: float) -> float:
    """The shortest number whose own reciprocal is ``bound``, so that the way back is exact."""
    if not bound or math.isinf(bound):
        return 0.0 if bound else math.inf
    rounded = (float(f"{1 / bound:.{digits}g}") for digits in range(1, 16))
    return next((number for number in rounded if 1 / number == bound), 1 / bound)


def load_checkpoint_engine(job: Job) -> None:
    """Has a checkpoint engine's module imported in the way that the target offers. Runs after the moves."""
    target, native = job.target, f"{ROLLOUT}.checkpoint_engine"
    backend = f"{native if target.meets('0.7.1-') else 'checkpoint_engine'}.backend"
    key = f"{native if target.meets('0.8.0-') else 'checkpoint_engine'}.custom_backend_module"
    module = job.values.get(key)
    if ours := engine_module(job.values.get(backend), module):
        cause = key if module else backend
        job.write(key, ours, cause)
        job.report(cause, "moved", f"needs {key}={ours}, which loads the engine.", to=(key,))
    module, modules = job.values.get(key), job.values.get(EXTERNAL_MODULES)
    if target.meets("0.7.1") and isinstance(module, str) and module not in str(modules).split(","):
        job.write(EXTERNAL_MODULES, environment.join_modules(modules, module), key)
        job.report(key, "moved", f"is loaded through {EXTERNAL_MODULES} in verl 0.7.1.", to=(EXTERNAL_MODULES,))
