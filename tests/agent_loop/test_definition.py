"""Mistakes in a loop's definition show where it is written, with no verl installed."""

import pytest

from verl_compat import AgentLoop, AgentOutput, register_agent_loop


class Fine(AgentLoop):
    async def run(self, sampling_params, **row): ...


class Blocking(AgentLoop):
    def run(self, sampling_params, **row): ...


class WithConstructor(Fine):
    def __init__(self, trainer_config, **kwargs): ...


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (object, "subclass of verl_compat.AgentLoop"),
        (AgentLoop, "async def run"),
        (Blocking, "async def run"),
        (WithConstructor, "setup"),
    ],
)
def test_a_class_that_could_not_run_is_refused(loop, message):
    with pytest.raises(TypeError, match=message):
        register_agent_loop("mine")(loop)


def test_the_decorator_needs_a_name_and_returns_the_class():
    assert register_agent_loop("mine")(Fine) is Fine
    with pytest.raises(TypeError, match="needs a name"):
        register_agent_loop(Fine)


def test_the_hook_that_verl_stopped_calling_is_refused():
    with pytest.raises(TypeError, match="init_class would never be called"):
        type("Old", (Fine,), {"init_class": classmethod(lambda cls, **_: None)})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_mask": [1]}, "response_mask has 1 entries for 2"),
        ({"response_logprobs": []}, "response_logprobs has 0 entries for 2"),
        ({"prompt_ids": []}, "prompt_ids is empty"),
    ],
)
def test_an_output_whose_lists_disagree_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        AgentOutput(**{"prompt_ids": [1], "response_ids": [2, 3], "response_mask": [1, 1], **fields})
