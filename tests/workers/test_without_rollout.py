import pytest

import verl_compat

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(
    "adapter",
    [
        pytest.param([], id="full", marks=pytest.mark.sampled("0.9.0")),
        pytest.param(["actor_rollout_ref.model.lora_rank=4"], id="lora", marks=pytest.mark.full),
    ],
)
def test_workers_train_on_a_batch_from_elsewhere(cpu_cluster, tiny_job, adapter):
    """As in a project with its own inference engine: no servers, and only the four tensors of a sequence."""
    import torch
    from verl import DataProto

    config = tiny_job("actor_rollout_ref.hybrid_engine=false", "algorithm.use_kl_in_reward=true", *adapter)
    tokens = torch.randint(256, (16, 12), generator=torch.Generator().manual_seed(0))
    batch = DataProto.from_dict(
        {
            "input_ids": tokens,
            "responses": tokens[:, -5:],
            "attention_mask": torch.ones_like(tokens),
            "position_ids": torch.arange(12).repeat(16, 1),
            "advantages": torch.ones(16, 5),
        }
    )
    with verl_compat.Workers.create(config) as workers:
        before = workers.log_probs(batch)
        assert "actor/kl_loss" not in workers.update_actor(batch.union(before))
        start = before.batch["old_log_probs"]
        assert workers.log_probs(batch).batch["old_log_probs"].mean() > start.mean() + 0.01
        torch.testing.assert_close(workers.ref_log_probs(batch).batch["ref_log_prob"], start, atol=0.04, rtol=0)
