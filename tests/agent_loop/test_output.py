"""What reaches verl of an agent loop's output."""

import pytest

from verl_compat.agent_loop import AgentOutput, output


@pytest.fixture
def fields_for_verl(monkeypatch):
    monkeypatch.setattr(output.in_verl, "build_output", dict)
    return lambda **fields: output.to_native(AgentOutput(**fields), prompt_length=2, response_length=3, pad_token=9)


def test_a_long_response_is_cut_together_with_all_that_follows_its_tokens(fields_for_verl):
    per_token = {"response_ids": (3, 4, 5, 6), "response_mask": (1, 0, 1, 1), "response_logprobs": (-1, 0, -2, -3)}

    fields = fields_for_verl(prompt_ids=(1, 2), routed_experts="abcdef", multi_modal_data={"images": [7]}, **per_token)

    assert fields == {
        **{name: list(values[:3]) for name, values in per_token.items()},
        "prompt_ids": [1, 2],
        "routed_experts": "abcde",
        "multi_modal_data": {"images": [7]},
        "num_turns": 0,
        "metrics": {},
        "extra_fields": {},
    }


def test_an_empty_response_becomes_one_masked_token(fields_for_verl):
    fields = fields_for_verl(prompt_ids=[1], response_ids=[], response_mask=[], reward_score=0.0)
    assert (fields["response_ids"], fields["response_mask"], fields["reward_score"]) == ([9], [0], 0.0)


def test_a_prompt_that_is_too_long_is_refused(fields_for_verl):
    with pytest.raises(ValueError, match="max_prompt_length"):
        fields_for_verl(prompt_ids=[1, 2, 3], response_ids=[4], response_mask=[1])
