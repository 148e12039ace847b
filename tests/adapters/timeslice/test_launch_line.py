"""The launch line of the orchestrator's guide, under `verl-compat run` and under `check`."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import verl_compat
from verl_compat.testing import tiny_overrides

MODULE = "verl.experimental.fully_async_policy.fully_async_main"
KEYS = [
    "+async_training.trainer_name=timeslice",
    "+ray_pg_extra_resources={trainer_pool: {trainer_node: 1}, rollout_pool: {rollout_node: 1}}",
]
VERL_COMPAT = [sys.executable, "-m", "verl_compat"]


@pytest.mark.parametrize(("start", "reported"), [("python3", 2), ("verl-compat run", 0)])
def test_check_reports_the_line_under_plain_python(tmp_path, start, reported):
    (tmp_path / "job.sh").write_text(f"{start} -m {MODULE} {shlex.join(KEYS)}\n")
    command = [*VERL_COMPAT, "check", tmp_path / "job.sh", "--verl=0.9.1", "--format=json"]
    findings = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    assert ["verl-compat run" in finding["message"] for finding in findings] == [True] * reported


@pytest.mark.cluster
@pytest.mark.full
@pytest.mark.parametrize(
    "cpu_cluster", [{"nodes": [{"GPU": 1, "rollout_node": 1}, {"GPU": 1, "trainer_node": 1}]}], indirect=True
)
def test_the_line_trains_locked_and_pinned(cpu_cluster, group, tmp_path):
    if not verl_compat.has("fully_async"):
        pytest.skip("this install has no fully async trainer")
    import ray

    recipe = [
        "data.train_batch_size=0",
        "rollout.nnodes=1",
        "rollout.n_gpus_per_node=1",
        "async_training.trigger_parameter_sync_step=1",
        "actor_rollout_ref.hybrid_engine=False",
        "actor_rollout_ref.rollout.checkpoint_engine.backend=object_store",
    ]
    command = [*VERL_COMPAT, "run", "-m", MODULE, *tiny_overrides(tmp_path), *recipe, *KEYS]
    environment = os.environ | group.environment("a")
    job = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr[-3000:]

    turns = re.findall(r"job=a (ACQUIRE|RELEASE) group=gpus", job.stderr)
    assert turns[:10] == ["ACQUIRE", "RELEASE"] * 5  # two to start, and one for each step
    pools = ray.util.placement_group_table().values()
    pins = {pool["name"][:12]: pool["bundles"][0].keys() - {"CPU", "GPU"} for pool in pools}
    assert pins == {"trainer_pool": {"trainer_node"}, "rollout_pool": {"rollout_node"}}
