"""The keys that each mode sets, and what it warns of or refuses."""

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.job_config import algorithm, modes

pytestmark = pytest.mark.filterwarnings("error::verl_compat.VerlCompatWarning")

ROLLOUT, HYBRID = "actor_rollout_ref.rollout", "actor_rollout_ref.hybrid_engine"
BACKEND = f"{ROLLOUT}.checkpoint_engine.backend"
BATCH = {"data.train_batch_size": 12, "actor_rollout_ref.actor.ppo_mini_batch_size": 4}


@pytest.fixture
def for_mode(catalogued_job, monkeypatch):
    monkeypatch.setattr(modes, "LOOPS", {})
    # It looks for the trainer's class in the installed verl.
    monkeypatch.setattr(modes, "_require_loop", lambda mode: None)
    return lambda mode, given, release="0.8.0": modes.for_mode(catalogued_job(release, BATCH | given), mode)


def selected(config, keys):
    return {key: OmegaConf.select(config, key) for key in keys}


@pytest.mark.parametrize("mode", ["colocated", "separate"])
def test_the_result_is_a_resolved_copy(for_mode, catalogued_job, mode):
    config = catalogued_job("0.8.0", {"trainer.experiment_name": "${trainer.project_name}"})
    OmegaConf.set_readonly(config, True)
    before = OmegaConf.to_container(config)

    result = OmegaConf.to_container(modes.for_mode(config, mode))

    assert result["trainer"]["experiment_name"] == before["trainer"]["project_name"]
    assert OmegaConf.to_container(config) == before


@pytest.mark.parametrize(
    ("given", "mode"),
    [
        ({}, "sync"),
        ({"mode": "async"}, "async"),
        ({"name": "a plug-in"}, "async"),
        ({"agent.agent_loop_config_path": "loops.yaml"}, "async"),
        ({"agent.default_agent_loop": "tool_agent"}, "async"),
        ({"multi_turn.enable": True}, "async"),
        ({"multi_turn.enable": True, "name": "sglang"}, "sync"),
    ],
)
def test_0_6_starts_servers_for_whatever_needs_an_agent_loop(for_mode, given, mode):
    config = for_mode("colocated", {f"{ROLLOUT}.{key}": value for key, value in given.items()}, "0.6.1")
    assert (config.actor_rollout_ref.rollout.mode, config.data.return_raw_chat) == (mode, mode == "async")


@pytest.mark.parametrize(
    ("mode", "given", "expected"),
    [
        ("colocated", {"trainer.total_training_steps": 1}, {BACKEND: "naive", HYBRID: True}),
        ("separate", {HYBRID: False, BACKEND: "nixl"}, {HYBRID: True, BACKEND: "nixl"}),
        ("separate", {"data.return_raw_chat": False}, {"data.return_raw_chat": True, BACKEND: "object_store"}),
        ("separate", {"trainer.nnodes": 3}, {"rollout.nnodes": 3, f"{ROLLOUT}.nnodes": 3}),
        ("separate", {f"{ROLLOUT}.nnodes": 2}, {"rollout.nnodes": 2, "trainer.nnodes": 1}),
        ("separate", {"rollout.n_gpus_per_node": 2}, {f"{ROLLOUT}.n_gpus_per_node": 2}),
        ("separate", {"actor_rollout_ref.model.lora_rank": 8}, {"actor_rollout_ref.model.lora.merge": True}),
        (
            "fully_async",
            {},
            {
                HYBRID: False,
                "data.train_batch_size": 0,
                "data.gen_batch_size": 1,
                f"{ROLLOUT}.calculate_log_probs": True,
                "async_training.require_batches": 3,
                "async_training.trigger_parameter_sync_step": 1,
                "async_training.partial_rollout": True,
                "async_training.use_trainer_do_validate": False,
            },
        ),
        ("fully_async", {"data.train_batch_size": 0}, {"async_training.require_batches": 1}),
        ("fully_async", {"async_training.require_batches": 3}, {"async_training.require_batches": 3}),
        (
            "fully_async",
            {"trainer.total_training_steps": 2, "rollout.total_rollout_steps": 24},
            {"rollout.total_rollout_steps": 24},
        ),
    ],
)
def test_each_mode_sets_its_keys(for_mode, mode, given, expected):
    assert selected(for_mode(mode, given), expected) == expected


@pytest.mark.parametrize(
    ("mode", "given", "key", "value"),
    [
        ("colocated", {HYBRID: False}, HYBRID, True),
        ("colocated", {BACKEND: "nccl"}, BACKEND, "naive"),
    ],
)
def test_a_setting_that_the_mode_overrules_is_named_in_a_warning(for_mode, mode, given, key, value):
    with pytest.warns(VerlCompatWarning, match=key):
        assert OmegaConf.select(for_mode(mode, given), key) == value


@pytest.mark.parametrize(
    ("mode", "given", "named"),
    [
        ("async", {}, "fully_async"),
        ("colocated", {f"{ROLLOUT}.name": None}, f"{ROLLOUT}.name"),
        ("colocated", {"trainer.total_training_steps": 0}, "total_training_steps"),
        ("colocated", {"trainer.total_training_steps": 1.5}, "total_training_steps"),
        ("colocated", {"custom_reward_function.path": "old_place.py"}, "custom_reward_function"),
        ("separate", {"distillation.enabled": True}, "(?i)distil"),
        ("separate", {"rollout.nnodes": 0}, "rollout.nnodes"),
        ("separate", {"rollout.n_gpus_per_node": 3}, "n_gpus_per_node"),
        ("fully_async", {"algorithm.adv_estimator": "remax"}, "(?i)remax"),
        ("fully_async", {"data.train_batch_size": 10}, "train_batch_size"),
        ("fully_async", {"async_training.require_batches": 1}, "train_batch_size is 12.*require_batches=null"),
        ("fully_async", {"trainer.total_training_steps": 2, "rollout.total_rollout_steps": 23}, "total_rollout_steps"),
        ("colocated", {f"{ROLLOUT}.do_sample": False}, "do_sample"),
        ("colocated", {"data.truncation": "start"}, "data.truncation"),
    ],
)
def test_what_a_mode_cannot_do_is_refused(for_mode, mode, given, named):
    with pytest.raises(ConfigError, match=named):
        for_mode(mode, given)


@pytest.mark.parametrize(
    ("given", "uses_v1"),
    [
        ({}, True),
        ({"algorithm.use_pf_ppo": True}, False),
        ({f"{ROLLOUT}.checkpoint_manager_class": "mine.Manager"}, False),
        *(({"algorithm.adv_estimator": name}, False) for name in ("remax", "gdpo", "tir_optimal_token_baseline")),
    ],
)
def test_what_v1_gets_wrong_goes_to_the_earlier_trainer(for_mode, monkeypatch, given, uses_v1):
    monkeypatch.setattr(modes, "find_spec", bool)
    assert for_mode("colocated", given, "0.9.1").trainer.use_v1 is uses_v1


def test_the_optimal_token_baseline_is_refused_where_verl_would_fail_late(for_mode):
    with pytest.raises(ConfigError, match=r"0\.8\.0 or later"):
        for_mode("colocated", {"algorithm.adv_estimator": "optimal_token_baseline", f"{ROLLOUT}.name": "cpu"}, "0.7.1")


def test_colocated_mode_keeps_the_workers_that_the_config_chose(for_mode):
    assert for_mode("colocated", {f"{ROLLOUT}.name": "a plug-in"}, "0.7.1").trainer.use_legacy_worker_impl == "auto"


def test_what_run_was_given_is_settled_with_the_rest(catalogued_job):
    settings = {"data.gen_batch_size": 24, "trainer.val_before_train": False, "trainer.balance_batch": False}
    given = algorithm.Given(keep_group=True, train_dataset=True, sampler=True)
    expected = {
        f"{ROLLOUT}.mode": "async",
        "data.gen_batch_size": 12,
        algorithm.BATCHES_PER_ROUND: 2,
        "data.train_files": "<train_dataset>",
        "data.val_files": "<train_dataset>",
        "data.dataloader_num_workers": 0,
        "trainer.balance_batch": True,
        algorithm.BALANCES: False,
    }

    config = modes.for_mode(catalogued_job("0.6.1", BATCH | settings), "colocated", given)

    assert selected(config, expected) == expected
