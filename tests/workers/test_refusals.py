"""Settings that cannot work are refused before Ray starts."""

import pytest

import verl_compat
from verl_compat.config import build
from verl_compat.errors import ConfigError
from verl_compat.installed import lookup

pytestmark = pytest.mark.verl

ROLLOUT = "actor_rollout_ref.rollout"
JOB = [
    f"{ROLLOUT}.name=vllm",
    f"{ROLLOUT}.mode=async",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
]


@pytest.fixture
def job(monkeypatch):
    """Values are written straight into the config, as a program that does not use `build` would."""
    from omegaconf import OmegaConf

    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))

    def make(values):
        config = build(overrides=JOB).config
        for key, value in values.items():
            section = "reward." if key.startswith("reward_model.") and "reward" in config else ""
            OmegaConf.update(config, section + key, value, force_add=True)
        return config

    return make


def own_pool(nodes, gpus):
    values = {"enable": True, "enable_resource_pool": True, "nnodes": nodes, "n_gpus_per_node": gpus}
    return {f"reward_model.{key}": value for key, value in values.items()}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({f"{ROLLOUT}.mode": "sync"}, "rollout.mode is sync"),
        ({f"{ROLLOUT}.name": "???"}, "Set actor_rollout_ref.rollout.name"),
        (own_pool(nodes=1, gpus=0), "reward_model.n_gpus_per_node is 0"),
        (own_pool(nodes=0, gpus=1), "reward_model.nnodes is 0"),
        ({"trainer.nnodes": 0}, "trainer.nnodes is 0"),
        ({f"{ROLLOUT}.tensor_model_parallel_size": 3}, "8 GPUs cannot be divided into replicas of 3"),
    ],
)
def test_both_ways_to_a_rollout_refuse(job, values, message):
    config = job(values)
    for start in (verl_compat.init_agent_loop_manager, verl_compat.Rollout.create):
        with pytest.raises(ConfigError, match=message):
            start(config)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"actor_rollout_ref.actor.optim.lr_warmup_steps_ratio": 0.1}, "Set trainer.total_training_steps"),
        ({"actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": None}, "ppo_micro_batch_size"),
        ({"actor_rollout_ref.hybrid_engine": False}, "mode='separate'"),
    ],
)
def test_training_settings(job, values, message):
    with pytest.raises(ConfigError, match=message):
        verl_compat.init_agent_loop_manager(job(values))


def test_a_config_that_is_not_one(job):
    with pytest.raises(ConfigError, match=r"build\(...\).config"):
        verl_compat.Workers.create(build())


def test_a_reward_function_under_its_old_key_is_never_dropped(job):
    config = job({"custom_reward_function.path": "mine.py"})
    if "reward" not in config:
        pytest.skip("the old key is this release's own")
    with pytest.raises(ConfigError, match="custom_reward_function"):
        verl_compat.Rollout.create(config)


@pytest.mark.parametrize("name", ["batch", "mine"])
def test_a_reward_manager_that_agent_loops_cannot_find(job, monkeypatch, name):
    from verl.workers.reward_manager.registry import REWARD_MANAGER_REGISTRY

    monkeypatch.setitem(REWARD_MANAGER_REGISTRY, "mine", object)
    if verl_compat.detect().release == "0.6.0":
        pytest.skip("agent loops still use the trainer's reward managers")
    config = job({})
    if "reward" in config:
        config.reward.reward_manager.name = name
    else:
        config.reward_model.reward_manager = name
    with pytest.raises(ConfigError, match="run_single"):
        verl_compat.Rollout.create(config)


def test_the_engine_of_0_7_is_not_left_to_compute_wrong_log_probs(job):
    from verl_compat.workers.engine import refuse_wrong_log_probs

    if not lookup.exists("verl.workers.engine_workers"):
        pytest.skip("no engine workers")
    if verl_compat.detect().version.is_devrelease:
        pytest.skip("a checkout may lie on either side of verl's fix")
    config = job({"actor_rollout_ref.model.use_remove_padding": False})
    if verl_compat.detect().release not in ("0.7.0", "0.7.1"):
        assert refuse_wrong_log_probs(config) is None
        return
    # The caller's own group may be of engine workers whatever the config says.
    with pytest.raises(ConfigError, match="use_remove_padding"):
        verl_compat.Workers(config, actor=type("Group", (), {"set_loss_fn": None}))
    config.trainer.use_legacy_worker_impl = "disable"
    with pytest.raises(ConfigError, match="use_remove_padding"):
        verl_compat.Workers.create(config)
