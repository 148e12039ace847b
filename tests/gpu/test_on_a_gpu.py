"""What `nox -s gpu` runs beside WPI's CUDA tests. The CPU cases check the tests themselves where there is no GPU."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from sequences import log_probs, plain_log_probs, random_batch

from verl_compat import Workers
from verl_compat.cluster import shipping

pytestmark = [pytest.mark.cluster, pytest.mark.full]
ACTOR = "actor_rollout_ref.actor"


@pytest.fixture
def gpu(shared_cluster, monkeypatch):
    import ray
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and a torch with CUDA")
    if not find_spec("flash_attn"):
        pytest.skip("needs flash-attn, as verl does on a GPU")
    shared_cluster.stop()
    # A Ray of the job's own, even if one is running on this machine.
    monkeypatch.setenv("RAY_ADDRESS", "local")
    yield
    ray.shutdown()


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_workers_train_save_and_load(request, tiny_job, tmp_path, device, strategy):
    import torch

    request.getfixturevalue("gpu" if device == "cuda" else "cpu_cluster")
    config = tiny_job(
        "actor_rollout_ref.hybrid_engine=false",
        "algorithm.use_kl_in_reward=true",
        *(f"{ACTOR}.fsdp_config.{part}_offload=true" for part in ("param", "optimizer")),
        *(f"++actor_rollout_ref.model.override_config.{_}attn_implementation=flash_attention_2" for _ in ("", "_")),
        *(["trainer.device=cuda"] if device == "cuda" else []),
        strategy=strategy,
    )
    batch = random_batch()
    with Workers.create(config) as workers:
        batch = batch.union(workers.log_probs(batch))
        start = batch.batch["old_log_probs"]
        torch.testing.assert_close(start, plain_log_probs(config, batch), atol=0.04, rtol=0)
        assert shipping.run_in(workers.actor, lambda _: torch.cuda.is_initialized()) == [device == "cuda"]

        workers.update_actor(batch)
        trained = log_probs(workers, batch)
        assert trained.mean() > start.mean() + 0.01
        torch.testing.assert_close(workers.ref_log_probs(batch).batch["ref_log_prob"], start, atol=0.04, rtol=0)

        workers.save(tmp_path / "saved")
        workers.update_actor(batch)
        assert not torch.allclose(log_probs(workers, batch), trained, atol=0.01)
        workers.load(tmp_path / "saved")
        torch.testing.assert_close(log_probs(workers, batch), trained, atol=1e-3, rtol=0)


@pytest.mark.engines
@pytest.mark.timeout(1800)
def test_the_real_job_learns(gpu, tmp_path):
    """It downloads its model, unless REAL_JOB_MODEL names a folder."""
    model = ["--model", os.environ["REAL_JOB_MODEL"]] if "REAL_JOB_MODEL" in os.environ else []
    command = [sys.executable, Path(__file__).parents[2] / "examples/real.py", *model]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed)
    steps = re.findall(r"step +\d+ +reward (\S+) .* probabilities (\S+)", printed)
    rewards, gaps = ([float(value) for value in column] for column in zip(*steps, strict=True))
    assert "on the GPU" in printed
    assert len(rewards) == 15
    assert sum(rewards[-5:]) > sum(rewards[:5])
    assert max(gaps) < 0.02
