"""Settings that verl accepts and then gets wrong in silence, on our own server."""

import pytest

import verl_compat

pytestmark = [pytest.mark.cluster]


@pytest.mark.sampled("0.6.1", "0.7.1", "0.9.1")
@pytest.mark.parametrize("mode", ["colocated", pytest.param("separate", marks=pytest.mark.full)])
def test_the_baseline_of_remax_is_the_greedy_response(cpu_cluster, tiny_job, mode):
    def reward(solution_str, **_):
        # Untrained, the model's likeliest next token is always the last one again: the prompt's line break.
        return {"score": float(solution_str == "\n" * 8), "acc": len(set(solution_str))}

    config = tiny_job("algorithm.adv_estimator=remax", "trainer.total_training_steps=1")
    metrics = verl_compat.run(config, mode=mode, reward=reward)
    assert metrics["critic/score/max"] == 0
    assert metrics["critic/advantages/max"] == metrics["critic/advantages/min"] == -1


@pytest.mark.sampled("0.6.1")
def test_agent_loops_run_under_the_defaults_of_the_oldest_releases(cpu_cluster, tiny_job):
    config = tiny_job("trainer.total_training_steps=1")
    defaults = verl_compat.config.build().config
    config.actor_rollout_ref.rollout.mode = defaults.actor_rollout_ref.rollout.mode
    config.data.return_raw_chat = defaults.data.return_raw_chat
    assert verl_compat.run(config)["num_turns/mean"] == 2


@pytest.mark.sampled("0.9.1")
def test_fully_async_takes_the_length_of_its_schedule_from_the_data(cpu_cluster, tiny_job, recorder, events):
    if not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")
    length = "trainer.total_training_steps=null", "trainer.total_epochs=1", "data.train_max_samples=16"
    verl_compat.run(tiny_job(*length, "actor_rollout_ref.actor.optim.lr_warmup_steps_ratio=1"), recorder, "fully_async")
    rates = [step["actor/lr"] for step in events.take()[1]]
    assert rates == pytest.approx([0, 0.0025, 0.005, 0.0075])
