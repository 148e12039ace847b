"""With no option, a gradient is the one that plain PyTorch gives: on any release, ranks and micro-batches."""

import copy
import itertools
import pickle
from functools import partial

import pytest

import verl_compat
from verl_compat.cluster import shipping
from verl_compat.testing import untamed_job

pytestmark = pytest.mark.cluster
ACTOR, NORM = "actor_rollout_ref.actor", "seq-mean-token-sum-norm"
ROWS, PROMPT, WIDTH = 16, 4, 24
MODES = ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", NORM]
LOSSES = ["vanilla", "gspo", "gpg", "geo_mean", "kl_cov", "clip_cov", "sapo", "cispo", "dppo_tv", "dppo_kl"]
# Half of the 2% by which any two releases may differ.
TOLERANCE = 0.01


def samples():
    import torch

    generator = torch.Generator().manual_seed(0)
    present = torch.arange(WIDTH) < torch.randint(1, WIDTH - 2, (ROWS, 1), generator=generator)
    mask = present.long()
    mask[::3, 1:3] = 0  # a tool's tokens
    attention = torch.cat([torch.ones(ROWS, PROMPT, dtype=torch.long), present.long()], 1)
    tokens = torch.randint(10, 90, attention.shape, generator=generator)
    tensors = {"input_ids": tokens, "responses": tokens[:, PROMPT:], "attention_mask": attention}
    tensors |= {"position_ids": attention.cumsum(1) - 1, "response_mask": mask}
    tensors |= {name: torch.randn(ROWS, 1, generator=generator) * mask for name in ("advantages", "returns")}
    return verl_compat.DataProto.from_dict(tensors)


def plain_norm(model, losses_of, batch, mode):
    import torch

    mask = batch.batch["response_mask"]
    logits = model(batch.batch["input_ids"], attention_mask=batch.batch["attention_mask"]).logits[:, PROMPT - 1 : -1]
    sums = (losses_of(logits) * mask).sum(-1)
    loss = {
        "token-mean": sums.sum() / mask.sum(),
        "seq-mean-token-sum": sums.mean(),
        "seq-mean-token-mean": (sums / mask.sum(-1)).mean(),
        NORM: sums.mean() / WIDTH,
    }[mode]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))]).norm().item()


def mode_of(loss, mode):
    """While the policy has not changed, every loss has the gradient of REINFORCE, under one of the means."""
    return "seq-mean-token-mean" if loss in ("geo_mean", "sapo") or (loss, mode) == ("gspo", "token-mean") else mode


def reconfigure(role, section, worker):
    """New workers for each setting would take a hundred times as long."""
    trainer = getattr(worker, role, worker)
    config = trainer.loss_fn.keywords["config"] if hasattr(trainer, "engine") else trainer.config
    size = section.ppo_micro_batch_size_per_gpu
    vars(config).update(loss_agg_mode=section.loss_agg_mode, ppo_micro_batch_size_per_gpu=size)
    vars(config).update({"loss_scale_factor": section.loss_scale_factor} if "loss_scale_factor" in section else {})
    if role == "actor":
        vars(config.policy_loss).update(loss_mode=section.policy_loss.loss_mode)
        vars(getattr(trainer, "engine_config", config)).update(micro_batch_size_per_gpu=size)


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        pytest.param("fsdp2", 1, marks=pytest.mark.full),
        pytest.param("fsdp2", 2, marks=pytest.mark.sampled("0.6.0", "0.9.1")),
        pytest.param("megatron", 1, marks=[pytest.mark.engines, pytest.mark.full]),
        pytest.param("megatron", 2, marks=[pytest.mark.engines, pytest.mark.sampled("0.6.1")]),
    ],
)
def test_the_first_gradient(cpu_cluster, tmp_path, strategy, ranks):
    from transformers import AutoModelForCausalLM, AutoModelForTokenClassification
    from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY

    settings = [f"{ACTOR}.{key}" for key in ("use_kl_loss=false", "entropy_coeff=0")]
    settings += [f"{ACTOR}.policy_loss.clip_cov_{key}" for key in ("lb=1.6", "ub=1.8", "ratio=0.02")]
    settings += [f"{role}.{key}" for role in (ACTOR, "critic") for key in ("optim.lr=0", "ppo_mini_batch_size=4")]
    settings += [f"trainer.n_gpus_per_node={ranks}", "actor_rollout_ref.hybrid_engine=false"]
    config, batch = untamed_job(tmp_path, *settings, strategy=strategy), samples()
    tensors = batch.batch

    def policy_losses(clips, logits):
        log_probs, mask = (
            logits.log_softmax(-1).gather(-1, tensors["responses"][..., None])[..., 0],
            tensors["response_mask"],
        )
        centred = [each - each[mask.bool()].mean() for each in (tensors["advantages"], log_probs)]
        clipped = ((centred[0] * centred[1] - 1.7).abs() < 0.1) & mask.bool()
        assert 0 < clipped.sum() <= 0.02 * mask.sum()
        return -tensors["advantages"] * log_probs * ~(clipped & clips)

    policy = AutoModelForCausalLM.from_pretrained(config.actor_rollout_ref.model.path).float()
    expected = {
        ("actor", mode, clips): plain_norm(policy, partial(policy_losses, clips), batch, mode)
        for mode, clips in itertools.product(MODES, (False, True))
    }
    # Megatron draws the critic's head at random, so there the critic is compared only with itself.
    if strategy != "megatron":
        critic = AutoModelForTokenClassification.from_pretrained(config.critic.model.path).float().eval()
        for mode in MODES:
            expected["critic", mode, False] = plain_norm(
                critic, lambda v: (v[..., 0] - tensors["returns"]) ** 2 / 2, batch, mode
            )

    trials = [("actor", loss) for loss in LOSSES if loss in POLICY_LOSS_REGISTRY] + [("critic", "vanilla")]
    ratios, by_value = {}, pickle.loads(shipping.pickled(reconfigure))
    with verl_compat.Workers.create(config) as created:
        batch = batch.union(created.log_probs(batch)).union(created.values(batch))
        for (role, loss), mode, count in itertools.product(trials, MODES, (1, 8)):
            trial = copy.deepcopy(config)
            trial.actor_rollout_ref.actor.policy_loss.loss_mode = loss
            for section in (trial.actor_rollout_ref.actor, trial.critic):
                section.update(loss_agg_mode=mode, ppo_micro_batch_size_per_gpu=ROWS // ranks // count)
            workers = verl_compat.Workers(trial, actor=created.actor, critic=created.critic)
            section = workers.config.actor_rollout_ref.actor if role == "actor" else workers.config.critic
            shipping.run_in(created.actor, partial(by_value, role, section), role=role)
            norm = getattr(workers, f"update_{role}")(batch)[f"{role}/grad_norm"]
            ratios[role, loss, mode, count] = norm / expected.setdefault(
                (role, mode_of(loss, mode), loss == "clip_cov"), norm
            )

    print(f"{len(ratios)} gradients, at most {max(abs(ratio - 1) for ratio in ratios.values()):.2%} off")
    assert {key: ratio for key, ratio in ratios.items() if abs(ratio - 1) > TOLERANCE} == {}
