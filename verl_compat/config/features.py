"""Features that stop working, with no error, unless a later release is given more than a renamed key."""

from __future__ import annotations

from verl_compat.config.state import TranslationState
from verl_compat.config.verdicts import ROLLOUT

AGENT_LOOP = f"{ROLLOUT}.agent.default_agent_loop"
MULTI_TURN = f"{ROLLOUT}.multi_turn.enable"
TRUNCATION = "data.truncation"
OVERLONG = "reward_model.overlong_buffer"
_OVERLONG_NOW = "reward.reward_kwargs.overlong_buffer_cfg"
_LONGEST_REPLY = "reward.reward_kwargs.max_resp_len"

#: What `explain` says of each key that is handled here.
NOTES = {
    MULTI_TURN: f"Up to 0.6.1 the synchronous SGLang rollout calls the tools. Later, set {AGENT_LOOP}=tool_agent.",
    TRUNCATION: "Not used from 0.7.0. Up to 0.7.1 an overlong prompt then crashes; from 0.8.0 it is cut on the left.",
    OVERLONG: f"Only the DAPO recipe reads it. From 0.7.1 verl reads {_OVERLONG_NOW} and {_LONGEST_REPLY}.",
}


def keep_features(state: TranslationState) -> None:
    _keep_tools(state)
    _keep_overlong_penalty(state)
    _check_truncation(state)


def _keep_tools(state: TranslationState) -> None:
    """With agent loops, a row that has no `agent_name` gets one turn, whatever `multi_turn` says."""
    was_sync = state.value(f"{ROLLOUT}.name") == "sglang" and state.given.get(f"{ROLLOUT}.mode", "sync") == "sync"
    has_tools = state.values.get(MULTI_TURN) is True and state.values.get(f"{ROLLOUT}.multi_turn.tool_config_path")
    is_chosen = AGENT_LOOP in state.values and (AGENT_LOOP in state.explicit or not state.is_default(AGENT_LOOP))
    if not (was_sync and has_tools and state.target.meets("0.7.0-")) or is_chosen:
        return
    text = f"calls no tools by itself in verl {state.target.release}."
    if state.source is None:
        advice = f"Set {AGENT_LOOP}=tool_agent, unless the rows have an agent_name."
        state.report(MULTI_TURN, "meaning", f"{text} {advice}", lost=True)
    elif state.source.meets("-0.6.1"):
        state.write(AGENT_LOOP, "tool_agent", MULTI_TURN)
        state.report(MULTI_TURN, "meaning", f"{text} {AGENT_LOOP}=tool_agent does.", to=(AGENT_LOOP,))


def _keep_overlong_penalty(state: TranslationState) -> None:
    """The DAPO recipe handed this section to its reward manager. The reward loop's manager looks for it itself."""
    if not state.target.meets("0.7.1-"):
        return
    for key in [key for key in state.values if key.startswith(f"{OVERLONG}.")]:
        new = _OVERLONG_NOW + key.removeprefix(OVERLONG)
        value = state.values.pop(key)
        if not _is_set(state, new):
            state.write(new, value, key)
        written: tuple[str, ...] = (new,)
        if key.endswith(".enable") and value is not False and not _is_set(state, _LONGEST_REPLY):
            state.write(_LONGEST_REPLY, "${data.max_response_length}", key)
            written += (_LONGEST_REPLY,)
        state.report(key, "moved", f"is {' and '.join(written)} in verl {state.target.release}.", to=written)


def _is_set(state: TranslationState, key: str) -> bool:
    return key in state.values or key.replace("reward.", "reward_model.", 1) in state.values


def _check_truncation(state: TranslationState) -> None:
    target = state.target
    is_meant = TRUNCATION in state.values and (TRUNCATION in state.explicit or not state.is_default(TRUNCATION))
    if not is_meant or not target.meets("0.7.0-") or (state.source and state.source.meets("0.7.0-")):
        return
    # A dataset of the project's own may well use it, and after the filter no prompt is too long.
    if state.value("data.custom_cls.path") or state.value("data.filter_overlong_prompts") is not False:
        return
    same, fate = ("left", "is cut on the left") if target.meets("0.8.0-") else ("error", "crashes the agent loop")
    if state.is_readable(TRUNCATION) and state.value(TRUNCATION) != same:
        text = f"has no effect in verl {target.release}, where an overlong prompt {fate}."
        state.report(TRUNCATION, "inert", f"{text} Set data.filter_overlong_prompts=True.", lost=True)
