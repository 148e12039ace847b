"""Real training in each mode. Runs are dear, so each one proves many things."""

from pathlib import Path

import pytest

import verl_compat
from verl_compat.testing import read_curve

pytestmark = pytest.mark.cluster

CHECKED = [
    "trainer.total_training_steps=2",
    "trainer.val_before_train=true",
    "trainer.test_freq=2",
    "trainer.save_freq=1",
]
PPO = [
    "algorithm.adv_estimator=gae",
    "critic.ppo_mini_batch_size=4",
    "actor_rollout_ref.actor.use_kl_loss=true",
]
GAP = "training/rollout_probs_diff_max"


def documented_order(mode, steps, *, validate=(), save=(), unsynced=()):
    """Step 0 in `validate` is the validation before training."""
    away = [] if mode == "colocated" else [("unlock",), ("lock",)]
    validation = [("validate_begin",), *away, ("validate_end", True)]
    order = [("lock",), ("init_workers_begin",), *away, ("init_workers_end",), ("train_begin",)]
    order += [("update_weights_begin",), ("update_weights_end", True), *(validation if 0 in validate else [])]
    for step in steps:
        order += [("unlock",), ("lock",)] if mode == "colocated" else []
        order += [("step_begin", step), ("sample_begin",), *away, ("sample_end",)]
        order += [("update_weights_begin",), ("update_weights_end", step not in unsynced)]
        order += validation if step in validate else []
        order += [("save_checkpoint", step == steps[-1])] if step in save else []
        order += [("step_end", step)]
    return [*order, ("train_end",), ("unlock",)]


def saved(config):
    return sorted(path.parent.name for path in Path(config.trainer.default_local_dir).glob("*/actor"))


def skip_without(mode):
    if mode == "fully_async" and not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")


def check_mode(mode, config, recorder, events):
    offset = 10

    def reward(solution_str, **_):
        return offset + sum(map(str.isalpha, solution_str)) / 8

    before = config.copy()
    last = verl_compat.run(config, recorder, mode, reward=reward)

    order, metrics = events.take()
    assert order == documented_order(mode, [1, 2], validate=[0, 2], save=[1, 2])
    assert config == before
    assert last == metrics[-1]
    assert [step["training/global_step"] for step in metrics] == [1, 2]
    assert [any(key.startswith("val-core/") for key in step) for step in metrics] == [False, True]
    assert saved(config) == ["global_step_2"]
    curve = read_curve(config.trainer.default_local_dir)
    assert [(line["step"], line.get(GAP)) for line in curve] == [(0, None), (1, metrics[0][GAP]), (2, last[GAP])]
    for step in metrics:
        assert step["critic/score/min"] >= offset
        assert step["actor/grad_norm"] > 0
        # A rollout that missed a sync is off by about 1e-2.
        assert step[GAP] < 1e-3


def test_colocated(cpu_cluster, tiny_job, recorder, events):
    check_mode("colocated", tiny_job(*CHECKED), recorder, events)


def test_separate(cpu_cluster, tiny_job, recorder, events):
    check_mode("separate", tiny_job(*CHECKED), recorder, events)


@pytest.mark.sampled("0.8.0", "0.9.1")
def test_fully_async(cpu_cluster, tiny_job, recorder, events):
    skip_without("fully_async")
    check_mode("fully_async", tiny_job(*CHECKED, "async_training.staleness_threshold=0"), recorder, events)


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("colocated", marks=pytest.mark.sampled("0.7.1")),
        pytest.param("separate", marks=pytest.mark.full),
        pytest.param("fully_async", marks=pytest.mark.sampled("0.9.0")),
    ],
)
def test_ppo_resumes_at_the_end_of_an_epoch(mode, cpu_cluster, tiny_job, recorder, events, changed):
    skip_without(mode)
    config = tiny_job(
        *PPO,
        "trainer.total_training_steps=1",
        "trainer.save_freq=1",
        "trainer.total_epochs=2",
        "async_training.staleness_threshold=0",
    )
    config.data.train_files = config.data.val_files
    first = verl_compat.run(config, recorder, mode)
    assert events.take()[0] == documented_order(mode, [1], save=[1])

    second = verl_compat.run(changed(config, trainer__total_training_steps=2), recorder, mode)

    assert events.take()[0] == documented_order(mode, [2], save=[2])
    assert saved(config) == ["global_step_1", "global_step_2"]
    assert [line[GAP] for line in read_curve(config.trainer.default_local_dir)] == [first[GAP], second[GAP]]
    # The policy equals its reference until the first update, so this shows that the update was loaded.
    assert abs(first["actor/kl_loss"]) < 1e-5 < second["actor/kl_loss"]
    assert second[GAP] < 1e-3
    assert second["critic/grad_norm"] > 0


@pytest.mark.full
@pytest.mark.parametrize("mode", ["colocated", "separate", "fully_async"])
def test_a_finished_run_trains_no_further(mode, cpu_cluster, tiny_job, recorder, events):
    skip_without(mode)
    config = tiny_job("trainer.total_training_steps=1", "trainer.save_freq=1")
    verl_compat.run(config, mode=mode)

    assert verl_compat.run(config, recorder, mode) == {}
    assert events.take()[0] == documented_order(mode, [])


@pytest.mark.full
def test_fully_async_ends_and_resumes_in_mid_cycle(cpu_cluster, tiny_job, recorder, events, changed):
    skip_without("fully_async")
    config = tiny_job("async_training.trigger_parameter_sync_step=2", "trainer.save_freq=5")

    verl_compat.run(config, recorder, "fully_async")
    assert events.take()[0] == documented_order("fully_async", [1, 2, 3], save=[3], unsynced=[1])

    verl_compat.run(changed(config, trainer__total_training_steps=5), recorder, "fully_async")
    assert events.take()[0] == documented_order("fully_async", [4, 5], save=[5], unsynced=[4])
    assert [line["step"] for line in read_curve(config.trainer.default_local_dir)] == [1, 2, 3, 4, 5]


@pytest.mark.sampled("0.7.0")
def test_one_separate_subclass_trains_on_two_ranks_and_two_replicas(cpu_cluster, tiny_job):
    class Counting(verl_compat.SeparateRayPPOTrainer):
        def _fit_compute_advantage(self, batch):
            batch = super()._fit_compute_advantage(batch)
            self.metrics["rows"] = len(batch.batch["advantages"])
            return batch

    async def reward(solution_str, **_):
        return 10 + sum(map(str.isalpha, solution_str))

    config = tiny_job("trainer.total_training_steps=2", "trainer.n_gpus_per_node=2")
    metrics = verl_compat.run(config, Counting, "separate", reward=reward)

    assert metrics["rows"] == 16
    assert metrics["critic/score/min"] >= 10
    assert metrics[GAP] < 1e-3


@pytest.mark.full
def test_weights_follow_without_a_cache_to_free(cpu_cluster, tiny_job):
    config = tiny_job("trainer.total_training_steps=2", "actor_rollout_ref.rollout.free_cache_engine=false")

    assert verl_compat.run(config)[GAP] < 1e-3
