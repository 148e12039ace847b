"""Megatron goes on from a checkpoint whose optimizer is left out, as it must between some releases."""

import pytest

import verl_compat

pytestmark = [pytest.mark.cluster, pytest.mark.engines, pytest.mark.full]


def batch(advantage):
    import torch

    tokens = torch.arange(32).reshape(4, 8)
    ones = torch.ones_like(tokens)
    whole = {"input_ids": tokens, "attention_mask": ones, "position_ids": ones.cumsum(-1) - 1}
    return verl_compat.DataProto.from_dict({**whole, "responses": tokens[:, 4:], "advantages": ones[:, 4:] * advantage})


def after_update(workers, advantage):
    workers.update_actor(batch(advantage).union(workers.log_probs(batch(advantage))))
    return workers.log_probs(batch(advantage)).batch["old_log_probs"]


def test_the_first_step_keeps_the_loaded_weights(cpu_cluster, tiny_job, tmp_path):
    settings = ["hybrid_engine=false", "rollout.n=1", "actor.checkpoint.load_contents=[model,extra]"]
    config = tiny_job(*(f"actor_rollout_ref.{setting}" for setting in settings), strategy="megatron")
    with verl_compat.Workers.create(config) as workers:
        untrained, trained = after_update(workers, 0.0), after_update(workers, 1.0)
        workers.save(tmp_path / "saved")

    with verl_compat.Workers.create(config) as workers:
        workers.load(tmp_path / "saved")
        resumed = after_update(workers, 0.0)

    assert (resumed - trained).abs().max() < 0.1 * (untrained - trained).abs().max()
