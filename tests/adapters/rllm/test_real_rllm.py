"""rllm, unedited, on real vLLM."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from trained import assert_trained, logged, run_job

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.full,
    pytest.mark.skipif(not find_spec("rllm"), reason="needs a checkout of rllm; `nox -s projects` installs it"),
]
SCRIPT = Path(__file__).with_name("letters.py")


@pytest.mark.parametrize("trainer", ["unified", "agent_ppo_trainer"])
def test_rllm_trains_and_saves(cpu_cluster, tmp_path, trainer):
    from verl_compat.testing import tiny_overrides

    words = [f"--config-name={trainer}", *tiny_overrides(tmp_path, rollout="vllm"), f"hydra.run.dir={tmp_path}"]
    words = [word for word in words if not re.match(r"transfer_queue|.*agent\.num_workers", word)]
    words += ["actor_rollout_ref.actor.use_kl_loss=True", "trainer.save_freq=3", "trainer.test_freq=3"]
    words += ["actor_rollout_ref.actor.kl_loss_coef=0.01", "data.max_prompt_length=256"]
    # That trainer stops one step early.
    words += ["trainer.total_training_steps=4"] * (trainer == "agent_ppo_trainer")
    run = [sys.executable, "-m", "verl_compat", "run", "--from", "0.8.0", SCRIPT, *words]
    result = run_job(run, cpu_cluster, tmp_path)

    names = ("(?:actor/)?grad_norm", "(?:actor/)?kl_loss", "training/rollout_probs_diff_max")
    assert_trained(*(logged(result.stdout, name) for name in names))
    assert (tmp_path / "checkpoints/global_step_3/actor/model_world_size_1_rank_0.pt").exists()
