"""A driver outside the cluster, which reaches it through Ray Client."""

import pytest

import verl_compat
from verl_compat import ConfigError

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.full,
    pytest.mark.parametrize("cpu_cluster", [{"gpus": 2, "client": True}], indirect=True, ids=["client"]),
]


def assert_nothing_is_left():
    import ray

    assert ray.util.client.ray.is_connected()
    assert (ray.available_resources()["GPU"], ray.util.list_named_actors()) == (2, [])


@pytest.mark.parametrize("mode", ["colocated", "separate"])
def test_run_trains(cpu_cluster, tiny_job, mode):
    with pytest.raises(ConfigError, match=r"needs \d more GPUs, and the Ray cluster has 2 free"):
        verl_compat.run(tiny_job("trainer.n_gpus_per_node=4"), mode=mode)
    metrics = verl_compat.run(tiny_job("trainer.total_training_steps=1"), mode=mode)
    assert metrics["training/global_step"] == 1
    assert metrics["actor/grad_norm"] > 0
    assert_nothing_is_left()


def test_workers_and_a_rollout_train(cpu_cluster, tiny_job, tiny_prompts, tmp_path):
    config = tiny_job()

    def sample():
        rollout.sync_weights()
        batch = rollout.generate_sequences(tiny_prompts(config, 4).repeat(4))
        rollout.sleep()
        return batch

    def gap(batch):
        difference = workers.log_probs(batch).batch["old_log_probs"] - batch.batch["rollout_log_probs"]
        return (difference * batch.batch["response_mask"]).abs().max()

    with verl_compat.Workers.create(config) as workers, verl_compat.Rollout.create(config, workers) as rollout:
        old = sample()
        old = old.union(workers.log_probs(old))
        old.batch["advantages"] = old.batch["response_mask"].float()
        workers.update_actor(old)
        assert gap(sample()) < 0.05 < gap(old)
        workers.save(tmp_path / "saved")
        workers.load(tmp_path / "saved")
    assert_nothing_is_left()
