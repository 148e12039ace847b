"""verl's own command line trains on the CPU backend, from another process."""

import os
import re
import subprocess
import sys

import pytest

from verl_compat.testing import cpu_cluster, tiny_overrides

pytestmark = pytest.mark.cluster

LOOP_MODULE = """
import verl_compat

@verl_compat.register_agent_loop("short")
class Short(verl_compat.AgentLoop):
    async def run(self, sampling_params, **row):
        prompt = await self.apply_chat_template(row["raw_prompt"])
        response = await self.generate(prompt, {**sampling_params, "max_tokens": 5})
        return verl_compat.AgentOutput(
            prompt_ids=prompt,
            response_ids=response.token_ids,
            response_mask=[1] * len(response.token_ids),
            response_logprobs=response.log_probs,
        )
"""
GAP = "training/rollout_probs_diff_max"


def train(folder, *overrides):
    """Returns a function from a metric's name to its values."""
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *tiny_overrides(folder), *overrides]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr[-3000:]
    return lambda name: [float(value) for value in re.findall(rf"{name}:(?:np\.\w+\()?([-\d.e]+)", run.stdout)]


@pytest.mark.full
def test_plain_workers_load_the_backend_and_the_users_modules(shared_cluster, tmp_path, monkeypatch):
    """Forked workers inherit their imports, which would hide a module that cannot load in a fresh one."""
    shared_cluster.stop()
    (tmp_path / "my_loops.py").write_text(LOOP_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "my_loops")
    with cpu_cluster(fork=False):
        assert os.environ["VERL_USE_EXTERNAL_MODULES"].endswith(",my_loops")
        metric = train(tmp_path, "actor_rollout_ref.rollout.agent.default_agent_loop=short")
    assert metric("response_length/max")[:2] == [5, 5]
    assert max(metric(GAP)) < 1e-3
    assert min(metric("actor/grad_norm")) > 0


@pytest.mark.full
def test_a_dropped_sync_shows_in_verl_own_metric(cpu_cluster, tmp_path):
    (folder := tmp_path / "a job, é").mkdir()
    metric = train(
        folder,
        "+actor_rollout_ref.rollout.engine_kwargs.cpu.drop_updates=true",
        "actor_rollout_ref.rollout.load_format=auto",
    )
    first, *later = metric(GAP)
    assert first < 1e-3 < min(later)
