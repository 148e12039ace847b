"""What a config chooses: the workers, the roles, and where the reward's keys are."""

import pytest

from verl_compat.installed import choices

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
ENGINE = {"trainer.use_legacy_worker_impl": "disable"}
LORA = {f"{MODEL}.lora_rank": 1}


@pytest.mark.parametrize(
    ("release", "settings", "engine"),
    [("0.6.1", ENGINE, False), ("0.7.0", {}, False), ("0.7.0", ENGINE, True), ("0.8.0", {}, True)],
)
def test_engine_workers_are_opt_in_on_0_7_and_the_only_kind_later(catalogued_job, release, settings, engine):
    assert choices.uses_engine(catalogued_job(release, settings)) is engine


@pytest.mark.parametrize(
    ("question", "settings", "answer"),
    [
        (choices.needs_critic, {"algorithm.adv_estimator": "gae"}, True),
        (choices.needs_critic, {"algorithm.adv_estimator": "grpo"}, False),
        (choices.needs_critic, {"algorithm.adv_estimator": "gae", "critic.enable": False}, False),
        (choices.needs_critic, {"algorithm.adv_estimator": "grpo", "critic.enable": True}, True),
        (choices.needs_reference_policy, {}, False),
        (choices.needs_reference_policy, {"algorithm.use_kl_in_reward": True}, True),
        (choices.needs_reference_policy, {f"{ACTOR}.use_kl_loss": True}, True),
        (choices.uses_lora, {}, False),
        (choices.uses_lora, LORA, True),
        (choices.uses_lora, {f"{MODEL}.lora.rank": 1}, True),
        (choices.uses_lora, {f"{MODEL}.lora_adapter_path": "adapter"}, True),
    ],
)
def test_roles_follow_the_settings(catalogued_job, question, settings, answer):
    assert question(catalogued_job("0.6.1", settings)) is answer


def test_a_config_with_no_lora_keys_has_no_lora(catalogued_job):
    assert not choices.uses_lora(catalogued_job("0.6.0", variant="megatron"))


@pytest.mark.parametrize(("release", "prefix"), [("0.7.0", ""), ("0.7.1", "reward.")])
@pytest.mark.parametrize("enabled", [False, True])
def test_the_reward_is_read_where_the_release_keeps_it(catalogued_job, release, prefix, enabled):
    config = catalogued_job(release, {f"{prefix}reward_model.enable": enabled})

    assert choices.needs_reward_model(config) is enabled
    assert choices.reward_function_key(config) == f"{prefix}custom_reward_function"


@pytest.mark.parametrize(
    ("release", "settings", "shared"),
    [
        ("0.7.1", {}, False),
        ("0.7.1", LORA | ENGINE, True),
        ("0.7.0", LORA, True),
        ("0.7.0", LORA | ENGINE, False),
        ("0.7.0", LORA | {f"{ACTOR}.strategy": "megatron"}, False),
    ],
)
def test_the_base_model_is_the_reference_where_the_adapter_can_be_turned_off(catalogued_job, release, settings, shared):
    assert choices.ref_is_base_model(catalogued_job(release, settings)) is shared


def test_a_replica_takes_the_product_of_its_parallel_sizes(catalogued_job):
    sizes = {"tensor_model": 2, "data": 3, "pipeline_model": 5}
    config = catalogued_job("0.8.0", {f"{ROLLOUT}.{name}_parallel_size": size for name, size in sizes.items()})
    assert choices.replica_size(config.actor_rollout_ref.rollout) == 30


def test_a_class_that_is_not_configured_is_the_default():
    assert choices.configured_class({"manager": None}, "manager", dict) is dict
