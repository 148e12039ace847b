import json

import pytest

import verl_compat

pytestmark = [pytest.mark.cluster, pytest.mark.sampled("0.6.0")]

CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
TOOL = {
    "class_name": "verl.tools.base_tool.BaseTool",
    "config": {"type": "native"},
    "tool_schema": {
        "type": "function",
        "function": {
            "name": "look",
            "description": "Looks.",
            "parameters": {"type": "object", "properties": {}, "required": []},
        },
    },
}


def test_a_registered_loop_runs_beside_those_of_the_users_own_list(cpu_cluster, tiny_job, tiny_prompts, tmp_path):
    """The listed one is verl's tool agent, which the server's scripted response makes call a tool."""
    import ray
    from transformers import AutoTokenizer

    @verl_compat.register_agent_loop("constant")
    class Constant(verl_compat.AgentLoop):
        async def run(self, sampling_params, **row):
            return verl_compat.AgentOutput(prompt_ids=[1], response_ids=[2], response_mask=[1], response_logprobs=[0])

    listed = [{"name": "listed", "_target_": "verl.experimental.agent_loop.tool_agent_loop.ToolAgentLoop"}]
    (tmp_path / "loops.yaml").write_text(json.dumps(listed))
    (tmp_path / "tools.yaml").write_text(json.dumps({"tools": [TOOL]}))
    config = tiny_job(
        "data.max_response_length=128",
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path={tmp_path / 'loops.yaml'}",
        f"actor_rollout_ref.rollout.multi_turn.tool_config_path={tmp_path / 'tools.yaml'}",
        "actor_rollout_ref.rollout.multi_turn.enable=true",
    )
    prompts = tiny_prompts(config, 2)
    prompts.non_tensor_batch["agent_name"] = names = prompts.non_tensor_batch["uid"].copy()
    names[:] = ["listed", "constant"]
    with verl_compat.Rollout.create(config) as rollout:
        ray.get(cpu_cluster.servers()[0].configure.remote(replies={"Spell": CALL, "Updated": "Done"}))
        batch = rollout.generate_sequences(prompts).batch

    tokenizer = AutoTokenizer.from_pretrained(config.actor_rollout_ref.model.path)
    assert tokenizer.decode(batch["responses"][0][batch["response_mask"][0] == 1]) == f"{CALL}<|im_end|>Done<|im_end|>"
    assert "<|im_end|>\n<|im_start|>tool\nUpdated the tool state." in tokenizer.decode(batch["responses"][0])
    assert batch["responses"][1][batch["response_mask"][1] == 1].tolist() == [2]
