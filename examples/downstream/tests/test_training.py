from my_project import reward

import verl_compat


def test_verl_trains_on_our_reward(cpu_cluster, tiny_job):
    metrics = verl_compat.run(tiny_job("trainer.total_training_steps=2"), reward=reward)
    assert 1 < metrics["critic/score/mean"] <= 2
    assert metrics["actor/grad_norm"] > 0
