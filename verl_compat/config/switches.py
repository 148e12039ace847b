"""Sections that a job does not use, because of its other settings."""

from __future__ import annotations

import re
from collections.abc import Callable

from verl_compat.catalog import config_keys
from verl_compat.config.moves import spellings
from verl_compat.config.schema import backend_of
from verl_compat.config.state import TranslationState
from verl_compat.config.tree import lineage
from verl_compat.config.typos import near_key
from verl_compat.config.verdicts import ACTOR, AGENT_LOOP, MODEL, REF, ROLLOUT, TOOL_FILES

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
