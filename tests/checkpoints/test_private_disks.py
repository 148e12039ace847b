"""Jobs on a cluster where neither the GPU node nor the trainer's node shares a disk with the driver."""

import json
import subprocess
import sys
from collections import Counter

import newer_model
import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat.cluster import shipping
from verl_compat.testing import tiny_overrides

#: The first node is the driver's, and runs no trainer.
NODES = [{"CPU": 0}, {"GPU": 1}, {}]
GPU_NODE = 1

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.full,
    pytest.mark.parametrize("cpu_cluster", [{"nodes": NODES, "own_disks": [1, 2]}], indirect=True, ids=["private"]),
]


def on_disks(cluster, pattern):
    return sorted(file for disk in cluster.own_disks.values() for file in disk.glob(pattern))


def test_a_job_saves_prunes_and_resumes(cpu_cluster, tiny_job, tmp_path):
    def reward(extra_info, solution_str, **_):
        with (tmp_path / "rows").open("a") as rows:
            print(extra_info["index"], file=rows)
        return len(solution_str) % 2

    settings = [f"trainer.default_local_dir={cpu_cluster.disk}/run", "trainer.save_freq=1"]
    first = tiny_job(*settings, "trainer.max_actor_ckpt_to_keep=1", "trainer.total_training_steps=2")
    verl_compat.run(first, reward=reward)

    (actor,) = on_disks(cpu_cluster, "run/*/actor")
    assert actor == cpu_cluster.own_disks[GPU_NODE] / "run/global_step_2/actor"
    assert "rope_theta" in json.loads((actor / "huggingface/config.json").read_text())
    with pytest.raises(verl_compat.ConfigError, match="has no critic"):
        verl_compat.run(tiny_job(*settings, "algorithm.adv_estimator=gae"))
    (latest,) = on_disks(cpu_cluster, "run/latest*")
    latest.unlink()
    with pytest.raises(verl_compat.ConfigError, match="would start from step 0"):
        verl_compat.run(tiny_job(*settings))
    assert not (cpu_cluster.disk / "run").exists()

    # As if the last trainer had run on a node where the next cannot.
    (cpu_cluster.disk / "run/global_step_2").mkdir(parents=True)
    (cpu_cluster.disk / "run" / latest.name).write_text("2")
    for name in ("data.pt", "verl_compat.json"):
        (latest.parent / "global_step_2" / name).rename(cpu_cluster.disk / "run/global_step_2" / name)
    assert verl_compat.run(tiny_job(*settings), reward=reward)["training/global_step"] == 3

    assert Counter(map(int, (tmp_path / "rows").read_text().split())) == dict.fromkeys(range(12), 4)


def test_the_command_resumes_with_the_recorded_maths(cpu_cluster, tiny_job, tmp_path):
    settings = [f"trainer.default_local_dir={cpu_cluster.disk}/command", "trainer.save_freq=1"]
    verl_compat.run(tiny_job(*settings, "trainer.total_training_steps=1"))
    command = [sys.executable, "-m", "verl_compat", "run", "-m", "verl.trainer.main_ppo", *tiny_overrides(tmp_path)]

    subprocess.run([*command, *settings, "trainer.total_training_steps=2"], check=True, cwd=tmp_path)

    records = on_disks(cpu_cluster, "command/global_step_2/verl_compat.json")
    assert [json.loads(file.read_text())["maths"] for file in records] == ["stable"]
    assert not (cpu_cluster.disk / "command").exists()


def test_workers_take_a_model_from_their_node_and_save_there(cpu_cluster, tiny_job, tmp_path):
    disk, folder = cpu_cluster.own_disks[GPU_NODE], cpu_cluster.disk / "workers"
    config = tiny_job("algorithm.adv_estimator=gae", "actor_rollout_ref.actor.use_kl_loss=true")
    newer_model.as_version_5(tmp_path / "model", disk / "critic")
    config.critic.model.path = str(cpu_cluster.disk / "critic")
    config.actor_rollout_ref.model.path = newer_model.in_hub_cache(tmp_path / "model", disk / "hub", "tests/newer")

    with verl_compat.Workers.create(config) as workers:
        assert shipping.run_in(workers.actor, newer_model.thetas) == [[pytest.approx(newer_model.THETA, rel=0.02)] * 3]
        (stale := cpu_cluster.own_disks[2] / "workers/actor/model_world_size_1_rank_0.pt").parent.mkdir(parents=True)
        stale.touch()
        for step in (1, 2):
            workers.save(folder, step)
        workers.load(folder)
        with pytest.raises(verl_compat.ConfigError, match="would take that for a local folder"):
            workers.save("hdfs://store/saved")

    assert sorted(file.name for file in disk.glob("workers/*")) == ["actor", "critic", "verl_compat.json"]
    assert not stale.exists(), "an earlier job's shard, which a rank on that node would load"
    assert not folder.exists()


def test_a_job_trains_and_samples_with_the_models_own_rotary_settings(cpu_cluster, tiny_job, tmp_path):
    config = tiny_job("trainer.total_training_steps=1")
    if storage := OmegaConf.select(config, "transfer_queue.backend.SimpleStorage"):
        # TransferQueue would then also choose the node without CPUs.
        storage.num_data_storage_units = len(NODES)
    for disk in cpu_cluster.own_disks.values():
        newer_model.as_version_5(tmp_path / "model", disk / "newer")
    config.actor_rollout_ref.model.path = str(cpu_cluster.disk / "newer")

    class Inspecting(verl_compat.Trainer):
        def on_train_begin(self):
            (found,) = shipping.run_in(self.native.actor_rollout_wg, newer_model.thetas)
            assert found == [pytest.approx(newer_model.THETA, rel=0.02)]

    assert verl_compat.run(config, Inspecting)["training/rollout_probs_diff_max"] < 1e-3


def test_a_rollout_takes_a_model_from_its_node(cpu_cluster, tiny_job, tiny_prompts, tmp_path):
    config = tiny_job()
    newer_model.as_version_5(tmp_path / "model", cpu_cluster.own_disks[GPU_NODE] / "served")
    config.actor_rollout_ref.model.path = str(cpu_cluster.disk / "served")

    with verl_compat.Rollout.create(config) as rollout:
        assert len(rollout.generate_sequences(tiny_prompts(config, 2))) == 2
        (served,) = shipping.run_in(cpu_cluster.servers(), newer_model.served_theta)

    assert served == pytest.approx(newer_model.THETA, rel=0.02)
