"""The pieces of a loop against the installed verl's types, without Ray."""

import pytest

from verl_compat import AgentLoop, AgentOutput, register_agent_loop
from verl_compat.agent_loop import with_agent_loops
from verl_compat.agent_loop.output import to_native
from verl_compat.config import build
from verl_compat.errors import ConfigError, UnavailableError

pytestmark = pytest.mark.verl
once = pytest.mark.sampled("0.6.0", "0.9.1")


class Mine(AgentLoop):
    async def run(self, sampling_params, **row): ...


def test_an_output_is_cut_to_the_response_length_and_keeps_its_fields():
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

    output = AgentOutput(
        prompt_ids=(1, 2),
        response_ids=[3, 4, 5],
        response_mask=[1, 0, 1],
        response_logprobs=[-1, 0, -2],
        reward_score=0.0,
        metrics={"tool_calls": 2},
        extra_fields={"mine": 1},
    )
    native = to_native(output, prompt_length=2, response_length=2, pad_token=9)
    assert type(native) is AgentLoopOutput
    assert (native.response_ids, native.response_mask, native.response_logprobs) == ([3, 4], [1, 0], [-1, 0])
    assert (native.reward_score, native.metrics.tool_calls, native.extra_fields) == (0, 2, {"mine": 1})
    with pytest.raises(ValueError, match="max_prompt_length is 1"):
        to_native(output, prompt_length=1, response_length=2, pad_token=9)


def test_an_empty_response_becomes_one_masked_token():
    native = to_native(AgentOutput(prompt_ids=[1], response_ids=[], response_mask=[], response_logprobs=[]), 4, 4, 9)
    assert (native.response_ids, native.response_mask, native.response_logprobs) == ([9], [0], [0])


@pytest.mark.parametrize(
    ("name", "value"),
    [("routed_experts", [[0], [1]]), ("mm_processor_kwargs", {"fps": 2}), ("mm_processor_output", [{"a": 1}])],
)
def test_a_new_field_is_passed_on_or_refused(name, value):
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

    output = AgentOutput(prompt_ids=[1], response_ids=[2], response_mask=[1], **{name: value})
    if name in AgentLoopOutput.model_fields:
        assert getattr(to_native(output, 4, 4, 9), name) == value
    else:
        with pytest.raises(UnavailableError, match=f"does not read AgentOutput.{name}"):
            to_native(output, 4, 4, 9)


@once
@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "is not here"), ("name: a", "must hold a list"), ("- {name: mine, _target_: a.B}", "Rename one")],
)
def test_a_list_of_loops_that_cannot_be_merged_is_refused(tmp_path, text, message):
    register_agent_loop("mine")(Mine)
    config = build().config
    config.actor_rollout_ref.rollout.agent.agent_loop_config_path = str(path := tmp_path / "loops.yaml")
    if text:
        path.write_text(text)
    with pytest.raises(ConfigError, match=message):
        with_agent_loops(config)
