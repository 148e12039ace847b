"""A LoRA job trains an adapter, and its rollout samples with that adapter, or the job is refused."""

import pytest

from verl_compat import ConfigError
from verl_compat.weight_sync import lora

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
LORA = {f"{MODEL}.lora_rank": 8, f"{ROLLOUT}.mode": "async"}


@pytest.mark.parametrize(
    ("given", "read_by_fsdp"),
    [
        ({}, (0, 16, "all-linear")),
        ({"lora_rank": 8}, (8, 16, "all-linear")),
        ({"lora_rank": 8, "lora.rank": 8}, (8, 16, "all-linear")),
        ({"lora.rank": 1}, (1, 32, "all-linear")),
        ({"lora.rank": 8, "lora.alpha": 4}, (8, 4, "all-linear")),
        ({"lora.rank": 8, "lora_alpha": 2}, (8, 2, "all-linear")),
        ({"lora.rank": 8, "lora.target_modules": ["linear_fc1", "own"]}, (8, 32, ["gate_proj", "up_proj", "own"])),
    ],
)
@pytest.mark.parametrize("release", ["0.6.1", "0.8.0"])
def test_fsdp_gets_the_adapter_under_its_own_keys(catalogued_job, release, given, read_by_fsdp):
    config = catalogued_job(release, {f"{MODEL}.{key}": value for key, value in given.items()})

    lora.fix_keys(config)

    model = config.actor_rollout_ref.model
    assert (model.lora_rank, model.lora_alpha, model.target_modules) == read_by_fsdp


@pytest.mark.parametrize(("estimator", "rank"), [("gae", 8), ("grpo", 0)])
def test_a_critic_in_use_gets_its_adapter_too(catalogued_job, estimator, rank):
    config = catalogued_job("0.8.0", {"algorithm.adv_estimator": estimator, "critic.model.lora.rank": 8})
    lora.fix_keys(config)
    assert config.critic.model.lora_rank == rank


@pytest.mark.parametrize(
    ("variant", "given", "named"),
    [
        ("fsdp", {"lora.rank": 8, "lora_rank": 4}, "lora_rank"),
        ("fsdp", {"lora.rank": 8, "lora.dropout": 0.1}, "lora.dropout"),
        ("megatron", {"lora_rank": 1}, "lora_rank"),
    ],
)
def test_keys_that_the_backend_would_ignore_are_refused(catalogued_job, variant, given, named):
    config = catalogued_job("0.7.1", {f"{MODEL}.{key}": value for key, value in given.items()}, variant)
    with pytest.raises(ConfigError, match=f"{MODEL}.{named}"):
        lora.fix_keys(config)


@pytest.mark.parametrize("given", [{}, {f"{MODEL}.lora.rank": 8}, {f"{MODEL}.lora.rank": 8, f"{MODEL}.lora_rank": 8}])
def test_megatron_keeps_its_own_keys(catalogued_job, given):
    config = catalogued_job("0.7.0", given, "megatron")
    lora.fix_keys(config)
    assert config == catalogued_job("0.7.0", given, "megatron")


@pytest.mark.parametrize(
    ("release", "settings", "own_gpus", "merges"),
    [
        ("0.6.0", LORA, False, True),
        ("0.6.0", LORA | {f"{MODEL}.lora_rank": 0}, False, False),
        ("0.6.0", LORA | {f"{ROLLOUT}.mode": "sync"}, False, False),
        ("0.6.0", LORA | {f"{ROLLOUT}.name": "a plug-in"}, False, False),
        ("0.6.1", LORA, False, False),
        ("0.7.1", LORA | {f"{ROLLOUT}.name": "sglang"}, False, True),
        ("0.8.0", LORA | {f"{MODEL}.lora.merge": True}, False, True),
        ("0.8.0", LORA, True, True),
        ("0.9.0", LORA, True, False),
    ],
)
def test_we_merge_where_the_rollout_would_miss_the_adapter(catalogued_job, release, settings, own_gpus, merges):
    assert lora.needs_our_merge(catalogued_job(release, settings), own_gpus=own_gpus) is merges


def test_servers_that_get_merged_weights_are_told_of_no_adapter(catalogued_job):
    config = catalogued_job("0.6.1", LORA)
    lora.hide_from_servers(config)
    assert config.actor_rollout_ref.model.lora_rank == 0
