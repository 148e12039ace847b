"""Tools in verl's workers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import verl_compat
from verl_compat.agent_loop import tool_calls

pytestmark = pytest.mark.cluster

ROLLOUT, END = "actor_rollout_ref.rollout", "<|im_end|>"
SIZES = "data.max_prompt_length=640", "data.max_response_length=400"
CALLS = tool_calls.write("add", {"a": 1, "b": 2}) + tool_calls.write("wait", {})
REPLIES = {"Spell": CALLS, "seconds": "Done"}
RESULTS = f"\n<|im_start|>tool\n3{END}\n<|im_start|>tool\nError: wait took more than 0.5 seconds.{END}\n"
TOOLS = '''
import threading
import verl_compat, driver_sums

@verl_compat.tool
async def add(a: int, b: int):
    """Adds."""
    return driver_sums.add(a, b)

@verl_compat.tool(timeout=0.5)
def wait():
    """Hangs."""
    threading.Event().wait()
'''


@pytest.fixture
def tools(cpu_cluster, tmp_path, monkeypatch):
    """From modules that only this process can import."""
    (tmp_path / "driver_sums.py").write_text("def add(a, b): return a + b")
    (tmp_path / "driver_tools.py").write_text(TOOLS)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("driver_tools")
    yield [module.add, module.wait]
    del sys.modules["driver_tools"], sys.modules["driver_sums"]


@pytest.mark.sampled("0.9.1")
def test_a_rollout_calls_tools_beside_rows_that_have_none(cpu_cluster, tiny_job, tiny_prompts, tools, tokenizer):
    import ray

    config = tiny_job(*SIZES, f"{ROLLOUT}.agent.num_workers=2")
    prompts = tiny_prompts(config, 2)
    prompts.non_tensor_batch["agent_name"] = names = prompts.non_tensor_batch["uid"].copy()
    names[:] = ["tool_agent", "single_turn_agent"]
    with verl_compat.Rollout.create(config, tools=tools) as rollout:
        ray.get(cpu_cluster.servers()[0].configure.remote(replies=REPLIES))
        output = rollout.generate_sequences(prompts)

    responses, masks = output.batch["responses"], output.batch["response_mask"]
    assert tokenizer.decode(responses[0]).startswith(f"{CALLS}{END}{RESULTS}<|im_start|>assistant\nDone{END}")
    assert tokenizer.decode(responses[0][masks[0] == 1]) == f"{CALLS}{END}Done{END}"
    assert [output.non_tensor_batch[name].tolist() for name in tool_calls.COUNTS] == [[2, 0], [1, 0], [1, 0]]


@pytest.mark.full
@pytest.mark.parametrize("mode", ["colocated", "separate", "fully_async"])
def test_run_trains_with_tools_and_logs_their_errors(tiny_job, tools, mode):
    from omegaconf import OmegaConf

    if mode == "fully_async" and not verl_compat.has(mode):
        pytest.skip("this wheel has no fully async trainer")
    sizes = "data.train_batch_size=2", "actor_rollout_ref.actor.ppo_mini_batch_size=2", f"{ROLLOUT}.n=2"
    config = tiny_job(*SIZES, *sizes, "trainer.total_training_steps=1")
    OmegaConf.update(config, f"{ROLLOUT}.engine_kwargs.cpu.replies", REPLIES, force_add=True)

    def reward(data_source, solution_str, ground_truth, extra_info):
        return extra_info["tool_calls"] + solution_str.endswith("Done")

    metrics = verl_compat.run(config, mode=mode, tools=tools, reward=reward)
    assert [metrics[f"tools/{name}"] for name in ("calls", "errors", "timeouts")] == [2, 1, 1]
    assert metrics["critic/score/mean"] == 3


OLD_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Old(BaseTool):
    async def execute(self, instance_id, parameters):
        return ToolResponse(text="seconds"), 0, {}
"""


@pytest.mark.full
def test_verls_entry_point_calls_a_tool_as_the_followed_release_does(cpu_cluster, tmp_path):
    from verl_compat.testing import tiny_overrides

    Path(os.environ["VERL_COMPAT_CLUSTER"], "plugins", "old_tool.py").write_text(OLD_TOOL)
    function = {"name": "old", "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
    schema = {"type": "function", "function": function}
    entry = {"class_name": "old_tool.Old", "config": {"type": "native"}, "tool_schema": schema}
    (tmp_path / "tools.json").write_text(json.dumps({"tools": [entry]}))
    call = tool_calls.write("old", {})
    settings = [
        "data.max_response_length=96",
        "trainer.total_training_steps=1",
        f"trainer.rollout_data_dir={tmp_path / 'dump'}",
        f"hydra.run.dir={tmp_path}",
        f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
        f"{ROLLOUT}.multi_turn.tool_config_path={tmp_path / 'tools.json'}",
        f"+{ROLLOUT}.engine_kwargs.cpu.replies={{Spell:'{call}',seconds:Done}}",
    ]
    command = [sys.executable, "-m", "verl_compat", "run", "--like", "0.6.1", "-m", "verl.trainer.main_ppo"]
    subprocess.run([*command, *tiny_overrides(tmp_path), *settings], check=True, cwd=tmp_path)

    rows = map(json.loads, (tmp_path / "dump" / "1.jsonl").read_text().splitlines())
    assert {row["output"] for row in rows} == {f"{call}tool\nseconds\nassistant\nDone"}
