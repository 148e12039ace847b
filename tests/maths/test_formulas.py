"""With the installed release as the one to match, each of our formulas must give what verl's own code gives."""

import itertools
import random
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import ConfigError
from verl_compat.catalog import RELEASES
from verl_compat.catalog.maths import Rule, maths_of
from verl_compat.config import build
from verl_compat.job_config import like as job_config_like
from verl_compat.maths import choice, order, plan, trainer

MODES = ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
ACTOR = "actor_rollout_ref.actor"


@pytest.fixture
def installed():
    return maths_of(verl_compat.detect().release)


def responses(seed, rows=6, width=9):
    """Per-token values, and a mask with padding and a tool's tokens."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(width) < torch.randint(3, width, (rows, 1), generator=generator)
    mask[::2, 1] = False
    return torch.randn(rows, width, generator=generator), mask.long()


@pytest.mark.parametrize("release", ["0.5.0", "0.10", "latest", "", True])
def test_an_unknown_release_lists_the_known_ones(release):
    with pytest.raises(ConfigError, match=", ".join(RELEASES)):
        maths_of(release)


def test_a_release_that_yaml_read_as_a_number():
    assert maths_of(0.8).name == "0.8.0"


@pytest.mark.verl
@pytest.mark.parametrize(("mode", "seed"), list(itertools.product(MODES, range(3))))
def test_the_mean_of_a_micro_batch(installed, mode, seed):
    from verl.trainer.ppo.core_algos import agg_loss

    losses, mask = responses(seed)
    if seed and (mode, installed.name) != ("seq-mean-token-mean", "0.6.0"):  # which would divide by zero
        mask[0] = 0

    assert plan.aggregate(losses, mask, mode, installed, 9).allclose(agg_loss(losses, mask, mode))


@pytest.mark.verl
@pytest.mark.parametrize("mode", MODES)
def test_the_share_of_a_mini_batch(installed, mode):
    from verl.trainer.ppo.core_algos import agg_loss

    if Rule.WHOLE_BATCH_POLICY_LOSS not in installed.rules:
        pytest.skip("this release's default workers take no mean over the mini-batch")
    losses, mask = responses(0)
    from_verl = agg_loss(losses, mask, mode, dp_size=2, batch_num_tokens=150, global_batch_size=24, loss_scale_factor=7)

    ours = plan.aggregate(losses, mask, mode, installed, 7, plan.Totals(12, 75, 2))

    assert ours.allclose(from_verl)


@pytest.mark.verl
def test_the_longest_response_is_the_norm_of_an_unpadded_batch():
    import torch

    losses, mask = torch.ones(2, 8), torch.tensor([[1, 0, 1, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0]])

    assert plan.aggregate(losses, mask, MODES[-1], maths_of("0.9.1"), None) == 4 / 4 / 2


@pytest.mark.verl
@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_the_responses(installed, seed):
    import torch
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

    lengths = random.Random(seed).choices(range(1, 30), k=24)
    mask = torch.arange(30) < torch.tensor(lengths)[:, None]
    batch = verl_compat.DataProto.from_dict({"attention_mask": mask.long(), "row": torch.arange(24)})
    group, metrics = SimpleNamespace(world_size=3, _dispatch_info={"actor": [0, 1, 2]}), {}
    native = RayPPOTrainer.__new__(RayPPOTrainer)
    native.actor_rollout_wg = group
    native._balance_batch(batch, metrics)
    # From 0.9.0 this is no longer the default trainer, and it still has the order of 0.8.0.
    maths = maths_of("0.8.0") if Rule.ALWAYS_BALANCES in installed.rules else installed

    rows, logged = order.balance(lengths, group, maths)

    assert rows == batch.batch["row"].tolist()
    assert logged == pytest.approx({key: float(value) for key, value in metrics.items()})


@pytest.mark.verl
@pytest.mark.parametrize("seed", [[], ["++data.seed=7"]])
def test_the_order_of_the_prompts(installed, seed):
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = build(None, seed).config.data

    def two_epochs(sampler):
        loader = StatefulDataLoader(range(20), batch_size=3, drop_last=True, sampler=sampler)
        return [batch.tolist() for _ in range(2) for batch in loader]

    assert two_epochs(order.sampler(data, range(20), installed)) == two_epochs(
        verl_compat.create_rl_sampler(data, range(20))
    )


@pytest.mark.verl
def test_the_returns_of_reinforce_plus_plus(installed):
    from verl.trainer.ppo.core_algos import compute_reinforce_plus_plus_outcome_advantage

    rewards, mask = responses(0)
    config = OmegaConf.create({"algorithm": {"adv_estimator": "reinforce_plus_plus", "gamma": 0.9}})
    from_verl = compute_reinforce_plus_plus_outcome_advantage(rewards * mask, mask, config=config.algorithm)

    estimate = trainer.choose_returns.function(installed, None, "reinforce_plus_plus")

    for ours, expected in zip(estimate(rewards * mask, mask, config.algorithm), from_verl, strict=True):
        assert ours.allclose(expected, atol=1e-5)


@pytest.mark.parametrize(
    ("like", "changes", "named"),
    [
        ("0.6.1", {f"{ACTOR}.loss_agg_mode": "token-sum"}, "token-sum"),
        ("0.6.1", {f"{ACTOR}.strategy": "veomni"}, "strategy=veomni"),
        ("0.6.1", {"distillation.enabled": True}, "distillation.enabled"),
        ("0.9.1", {f"{ACTOR}.loss_agg_mode": MODES[-1], f"{ACTOR}.use_dynamic_bsz": True}, "loss_scale_factor"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(catalogued_job, like, changes, named):
    config = catalogued_job("0.8.0", {"verl_compat.like": like, **changes})

    with pytest.raises(ConfigError, match=f"like={like} cannot be matched.*{named}"):
        job_config_like.prepare(config)


@pytest.mark.verl
def test_the_key_comes_before_the_variable(monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, "0.6.1")
    configs = [build(None, [f"{ACTOR}.shuffle=true", *like]).config for like in ([], ["+verl_compat.like=0.9.1"])]

    for config in configs:
        job_config_like.prepare(config)

    # The FSDP workers of 0.6.1 do not shuffle.
    assert [(choice.chosen(c).name, c.actor_rollout_ref.actor.shuffle) for c in configs] == [
        ("0.6.1", False),
        ("0.9.1", True),
    ]
