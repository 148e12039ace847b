"""Programs under a real `uv run`, where Ray uploads the folder and starts each worker through uv."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv on the PATH")]

ALIASES = """
import ray, verl_compat.aliases
verl_compat.aliases.install()
ray.init(runtime_env={"working_dir": None})

@ray.remote
def old_import():
    import os
    from verl.utils.reward_score.math import remove_boxed
    return remove_boxed.__module__, "working_dir_files" in os.getcwd()

print(*ray.get(old_import.remote()))
"""
ALGORITHM = """
import sys, verl_compat
from verl_compat.testing import tiny_job

@verl_compat.register_advantage("ones")
def ones(batch, config):
    return batch.batch["response_mask"].float(), {"mine/advantage": 1}

@verl_compat.register_policy_loss("plain")
def plain(old_log_prob, log_prob, advantages, response_mask, config):
    return -log_prob * advantages, {"mine/loss": 2}

own = ["algorithm.adv_estimator=ones", "actor_rollout_ref.actor.policy_loss.loss_mode=plain"]
metrics = verl_compat.run(tiny_job(sys.argv[1], "trainer.total_training_steps=1", *own))
print("RESULT", int(metrics["mine/advantage"]), int(metrics["mine/loss"]), metrics["actor/grad_norm"] > 0)
"""


def uv_run(folder, program):
    (folder / "project").mkdir()
    (folder / "project" / "main.py").write_text(program)
    command = ["uv", "run", "--offline", "--no-project", "--python", sys.executable, "main.py", folder / "job"]
    variables = {**os.environ, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}
    return subprocess.check_output(command, cwd=folder / "project", env=variables, text=True, timeout=400)


@pytest.mark.full
def test_aliases_reach_the_workers(cpu_cluster, tmp_path):
    assert "verl.utils.reward_score.math_reward True" in uv_run(tmp_path, ALIASES)


@pytest.mark.full
def test_the_scripts_own_functions_reach_the_workers(cpu_cluster, tmp_path):
    assert "RESULT 1 2 True" in uv_run(tmp_path, ALGORITHM)
