"""Which changes reach the caller, and which are dropped settings. Sections that are switched off give none."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace

from verl_compat.catalog import config_keys
from verl_compat.catalog.maths import INSTALLED, SOURCE_KEY, SOURCE_VARIABLE, maths_of_source
from verl_compat.config.decisions import (
    ACTOR,
    AGENT_LOOP,
    BY_MATHS,
    BY_OUR_JOBS,
    LIKE,
    MAX_MODEL_LEN,
    MODEL,
    REF,
    ROLLOUT,
    SAME_RESULTS,
    TOOL_FILES,
)
from verl_compat.config.moves import spellings
from verl_compat.config.report import Change
from verl_compat.config.schema import backend_of
from verl_compat.config.state import TranslationState
from verl_compat.config.tree import lineage
from verl_compat.config.typos import near_key

#: Whether a setting may have one of the values or, if none are given, may be on.
_MayBe = Callable[..., bool]

#: The keys of each section as a pattern, and when the job may use them.
_MODELS: dict[str, Callable[[_MayBe], bool]] = {
    r"critic\.": lambda may_be: (
        may_be("critic.enable", unset=False)
        or (may_be("critic.enable", None) and may_be("algorithm.adv_estimator", "gae"))
    ),
    # Up to 0.7.0 this section also holds the settings of reward functions.
    r"(reward\.)?reward_model\.(?!\w*reward_|overlong_buffer|sandbox_fusion|num_workers)": lambda may_be: may_be(
        "reward_model.enable"
    ),
}


def _any_of(*switches: str) -> Callable[[_MayBe], bool]:
    return lambda may_be: any(map(may_be, switches))


_SECTIONS = _MODELS | {
    rf"{REF}\.": lambda may_be: (
        may_be(f"{ACTOR}.use_kl_loss")
        or may_be("algorithm.use_kl_in_reward")
        or may_be("rllm.algorithm.kl_beta", unset=False)  # rllm turns the KL loss on later.
    ),
    r"(.*\.)?(global_profiler|profiler|profile|npu_profile)\.": _any_of("global_profiler.steps"),
    # The tool loop reads this section whatever `enable` says, and a row may ask for that loop.
    rf"{ROLLOUT}\.multi_turn\.": lambda may_be: (
        any(may_be(f"{ROLLOUT}.multi_turn.{name}") for name in ("enable", *TOOL_FILES))
        or may_be(AGENT_LOOP, "tool_agent")
    ),
    rf"{MODEL}\.lora\.": _any_of(
        *(f"{MODEL}.lora{end}" for end in (".rank", "_rank", ".adapter_path", "_adapter_path"))
    ),
    r"distillation\.": _any_of("distillation.enabled"),
    rf"{MODEL}\.mtp\.": _any_of(f"{MODEL}.mtp.enable"),
    rf"{MODEL}\.tiled_mlp\.": _any_of(f"{MODEL}.tiled_mlp.enabled"),
    rf"{ROLLOUT}\.prometheus\.": _any_of(f"{ROLLOUT}.prometheus.enable"),
    rf"{ROLLOUT}\.engine_kwargs\.trtllm\.": lambda may_be: may_be(f"{ROLLOUT}.name", "trtllm"),
}


def is_unused_model(state: TranslationState, key: str) -> bool:
    """Whether ``key`` belongs to a critic or a reward model that the settings themselves switch off."""
    return _is_off(state, key, _MODELS, is_whole_job=False)


def is_switched_off(state: TranslationState, key: str, *, is_whole_job: bool) -> bool:
    """For any section. Unless the settings are the whole job's, a switch that they leave out may be on."""
    return backend_of(key) not in (None, state.target.backend) or _is_off(state, key, _SECTIONS, is_whole_job)


def _is_off(
    state: TranslationState, key: str, sections: dict[str, Callable[[_MayBe], bool]], is_whole_job: bool
) -> bool:
    as_given = TranslationState(state.given, None, state.target)

    def may_be(switch: str, *values: object, unset: bool = True) -> bool:
        names = [name.key for name in spellings(switch)] or [switch]
        given = [name for name in names if any(outer in state.given for outer in lineage(name))]
        if not given and not is_whole_job:
            return unset
        return any(
            (name in given and not (name in state.given and as_given.is_readable(name)))
            or (as_given.value(name) in values if values else bool(as_given.value(name)))
            for name in given or names
        )

    is_off = any(re.match(pattern, key) and not is_used(may_be) for pattern, is_used in sections.items())
    # A misspelt key may be the switch itself.
    return is_off and (key in config_keys.all_keys() or not near_key(key, config_keys.all_keys()))


def changes_for_job(state: TranslationState) -> list[Change]:
    """For all the settings of a job that verl_compat starts."""
    return _select(state, is_ours=True, is_whole_job=True)


def changes_for_settings(state: TranslationState) -> list[Change]:
    """For settings that may go to plain verl, unless they or `verl-compat run` say that the job is ours."""
    is_ours = any((state.values.get(LIKE), state.values.get(SOURCE_KEY), os.environ.get(SOURCE_VARIABLE)))
    changes = _select(state, is_ours=is_ours, is_whole_job=False)
    source, target = state.source.release if state.source else None, state.target.release
    if source and not is_ours and maths_of_source(source).name != target:
        text = f"verl {target} by itself computes other numbers than {source} from the same samples. To keep those "
        text += f"of {source}, add +{SOURCE_KEY}={source} and start the job with verl_compat.run or `verl-compat run`."
        changes.append(Change(LIKE, "default", text))
    return changes


def _select(state: TranslationState, *, is_ours: bool, is_whole_job: bool) -> list[Change]:
    has_our_maths = is_ours and state.value(LIKE) != INSTALLED
    kept_by_us = (*BY_OUR_JOBS * is_ours, *BY_MATHS * has_our_maths)
    return [
        replace(change, lost=False) if change.lost and _is_harmless(state, change, is_whole_job) else change
        for change in state.changes
        if (change.key, change.kind) not in kept_by_us
        and not is_switched_off(state, change.key, is_whole_job=is_whole_job)
    ]


def _is_harmless(state: TranslationState, change: Change, is_whole_job: bool) -> bool:
    key = change.key
    if change in state.meanings:
        if state.source is None and os.environ.get(SOURCE_VARIABLE) and key in state.explicit:
            return True  # `verl-compat run` has converted and judged the command line.
        return key == MAX_MODEL_LEN and _has_same_limit(state, is_whole_job)
    # A copy of a whole config holds defaults that nobody chose, such as rollout.mode=sync.
    is_replaced = key in state.values and key in state.given and state.values[key] != state.given[key]
    return key in SAME_RESULTS or (
        is_replaced and state.is_copy and key not in state.explicit and state.is_default(key)
    )


def _has_same_limit(state: TranslationState, is_whole_job: bool) -> bool:
    """Whether `max_model_len` is obeyed as it is written, or cuts no response short."""
    if state.source is None and state.target.meets("0.7.1-"):
        return True
    limit, *lengths = map(state.value, (MAX_MODEL_LEN, f"{ROLLOUT}.prompt_length", f"{ROLLOUT}.response_length"))
    is_known = is_whole_job or {"data.max_prompt_length", "data.max_response_length"} <= state.given.keys()
    return is_known and all(isinstance(number, int) for number in (limit, *lengths)) and limit >= sum(lengths)
