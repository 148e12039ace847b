"""`like` and a user's policy loss in a loop of the user's own."""

import pytest

import verl_compat
from verl_compat.algorithms import registry

pytestmark = [pytest.mark.cluster, pytest.mark.sampled("0.6.1", "0.9.1")]
ACTOR = "actor_rollout_ref.actor"
# With 20 tokens to a micro-batch, the mini-batch falls into the responses (8, 1) and (5, 3).
LENGTHS, PROMPT = [8, 1, 5, 3], 4


def minus_the_advantage(old_log_prob, log_prob, advantages, response_mask, config):
    return -advantages * (log_prob - log_prob.detach()).exp()


def test_each_releases_mean_of_a_loss(cpu_cluster, tiny_job, monkeypatch):
    import torch

    monkeypatch.setitem(registry.POLICY_LOSSES, "mine", minus_the_advantage)
    mask = (torch.arange(8) < torch.tensor(LENGTHS)[:, None]).long()
    attention = torch.cat([torch.ones(4, PROMPT, dtype=torch.long), mask], 1)
    tokens = torch.arange(4 * 12).view(4, 12)
    tensors = {"input_ids": tokens, "responses": tokens[:, PROMPT:], "position_ids": attention.cumsum(1) - 1}
    tensors |= {"attention_mask": attention, "old_log_probs": mask * 0.0, "advantages": mask * torch.eye(4)[0][:, None]}
    batch = verl_compat.DataProto.from_dict(tensors)
    settings = [f"{ACTOR}.{s}" for s in ("policy_loss.loss_mode=mine", "ppo_mini_batch_size=1", "optim.lr=0")]
    settings += [f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.ppo_max_token_len_per_gpu=20"]
    settings += ["actor_rollout_ref.hybrid_engine=false"]

    with verl_compat.Workers.create(tiny_job(*settings)) as created:
        own = created.update_actor(batch)
        logged = {
            like: verl_compat.Workers(
                tiny_job(*settings, f"+verl_compat.like={like}"), actor=created.actor
            ).update_actor(batch)
            for like in ("0.6.1", "0.7.1", "0.9.1", "installed")
        }

    # Only the first response has an advantage: 8 of the 9 tokens of one of two micro-batches, and 8 of all 17.
    old, new = -8 / 9 / 2, -8 / 17
    losses = {like: metrics["actor/pg_loss"] for like, metrics in logged.items() if like != "installed"}
    assert losses == pytest.approx({"0.6.1": old / 2, "0.7.1": old, "0.9.1": new}, rel=1e-4)
    norms = {like: metrics["actor/grad_norm"] for like, metrics in logged.items()}
    assert norms["0.6.1"] / norms["0.9.1"] == pytest.approx(old / new, rel=0.01)
    assert own["actor/grad_norm"] == pytest.approx(norms["0.9.1"], 0.01)
    native = norms["0.6.1" if verl_compat.has("legacy_workers") else "0.9.1"]
    assert logged["installed"]["actor/grad_norm"] == pytest.approx(native, 0.01)
