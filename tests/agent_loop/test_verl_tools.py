"""verl's own tool loop gives the tokens of the release that the job follows, whichever is installed.

The expected texts are checked against verl itself where the followed release is the installed one.
"""

import asyncio
import json
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat.agent_loop import tool_calls, verl_tools
from verl_compat.catalog.releases import RELEASES

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.6.1", "0.7.1", "0.9.1")]
each_release = pytest.mark.parametrize("release", RELEASES)

END = "<|im_end|>"
TOOLS = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Old(BaseTool):
    calls = 0

    async def execute(self, instance_id, parameters):
        self.calls += 1
        return ToolResponse(text=str(self.calls // parameters.get("by", 1))), 0, {}

class New(BaseTool):
    async def execute(self, instance_id, parameters, agent_data):
        agent_data.extra_fields["asked"] = agent_data.messages[0]["content"]
        return ToolResponse(text="noted"), 0, {}

class Any(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=f"given {list(kwargs)}"), 0, {}
"""


def entry(name):
    function = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
    schema = {"type": "function", "function": function}
    return {"class_name": f"own_tools.{name}", "config": {"type": "native"}, "tool_schema": schema}


@pytest.fixture
def talk(config, tokenizer, servers, tmp_path, monkeypatch):
    """Runs one row through a new loop, built as an agent loop worker of the installed release builds it."""
    from verl.experimental.agent_loop import agent_loop, tool_agent_loop
    from verl.utils.dataset.rl_dataset import RLHFDataset

    (tmp_path / "own_tools.py").write_text(TOOLS)
    (path := tmp_path / "tools.json").write_text(json.dumps({"tools": [*map(entry, ("Old", "New", "Any"))]}))
    monkeypatch.syspath_prepend(tmp_path)
    config.actor_rollout_ref.rollout.multi_turn.tool_config_path = str(path)
    config.actor_rollout_ref.rollout.name = "vllm"
    # A class of its own, since 0.6 keeps the tools there.
    loop_class = type("Loop", (tool_agent_loop.ToolAgentLoop,), {"_class_initialized": False})
    tools = SimpleNamespace(tools=verl_compat.initialize_tools_from_config(str(path)))
    wrap = getattr(agent_loop, "DictConfigWrap", lambda config: SimpleNamespace(config=config))

    async def run(name, **arguments):
        loop = loop_class(
            trainer_config=wrap(config),
            server_manager=servers(tool_calls.write(name, arguments) + END, "Done" + END),
            tokenizer=tokenizer,
            processor=None,
            dataset_cls=RLHFDataset,
            tools=tools,
            hf_model_type="qwen2",
            data_config=wrap(config.data),
            dataset_config=wrap(config.data) if verl_compat.detect().release > "0.7.0" else config.data,
        )
        loop.response_length = config.data.max_response_length
        return await loop.run({}, raw_prompt=[{"role": "user", "content": "Go."}])

    return lambda name, **arguments: asyncio.run(run(name, **arguments))


def untrained(tokenizer, output):
    pairs = zip(output.response_ids, output.response_mask, output.response_logprobs, strict=True)
    return tokenizer.decode([token for token, mask, log_prob in pairs if not mask and not log_prob])


def result(tokenizer, output):
    return untrained(tokenizer, output).partition("tool\n")[2].partition(END)[0]


@each_release
def test_a_result_is_framed_as_on_that_release(talk, config, tokenizer, release):
    tokenizer.chat_template += "{{ mood if add_generation_prompt }}"
    OmegaConf.update(config, "data.apply_chat_template_kwargs", {"mood": "Calm:"}, force_add=True)
    separator, mood = "\n" * (release >= "0.9.0"), "Calm:" * (release >= "0.7.0")
    with verl_tools.follow(release, {"mood": "Calm:"}):
        whole = talk("New")
        assert untrained(tokenizer, whole) == f"{separator}<|im_start|>tool\nnoted{END}\n<|im_start|>assistant\n{mood}"
        # A result stays only if the model can write one more token.
        config.data.max_response_length = len(whole.response_ids) - 4
        assert talk("New").response_ids == whole.response_ids[:-4]
        config.data.max_response_length -= 1
        assert 0 not in talk("New").response_mask


@each_release
def test_errors_have_the_words_of_that_release(talk, tokenizer, release):
    cause = "integer division or modulo by zero"
    old = [f"Error when executing tool: {cause}", "Error when executing tool: 'Lost'"]
    new = [f"Error executing tool 'Old': {cause}", "Unknown function 'Lost'. Available tools: ['Old', 'New', 'Any']"]
    with verl_tools.follow(release, {}):
        assert [result(tokenizer, talk(name, by=0)) for name in ("Old", "Lost")] == (old if release < "0.8.0" else new)


@each_release
def test_each_tool_gets_the_arguments_that_it_was_written_for(talk, tokenizer, release):
    with verl_tools.follow(release, {}):
        assert result(tokenizer, talk("Old")) == "1"
        assert talk("New").extra_fields.get("asked") == ("Go." if release >= "0.7.1" else None)
        assert result(tokenizer, talk("Any")) == f"given {['agent_data'] * (release >= '0.7.0')}"


@each_release
def test_rows_share_a_tool_object_as_on_that_release(talk, tokenizer, release):
    with verl_tools.follow(release, {}):
        assert [result(tokenizer, talk("Old")) for _ in range(2)] == ["1", "1" if release.startswith("0.7") else "2"]


def test_verl_alone_breaks_a_tool_of_the_other_generation(talk, tokenizer):
    assert "agent_data" in result(tokenizer, talk("Old" if verl_compat.detect().release >= "0.7.0" else "New"))
