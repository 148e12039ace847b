"""What `run` sets, and what it refuses before Ray starts."""

from importlib import metadata

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import ConfigError, Trainer, UnavailableError
from verl_compat.config import build
from verl_compat.installed import choices, lookup
from verl_compat.job_config import modes
from verl_compat.trainer import base, launch

pytestmark = pytest.mark.verl


@pytest.fixture(autouse=True)
def never_starts(monkeypatch):
    monkeypatch.setattr(launch, "_Launch", lambda *_: pytest.fail("the job got as far as starting"))


def job(*overrides):
    return build(overrides=["actor_rollout_ref.rollout.name=vllm", *overrides]).config


def needs(feature):
    if not verl_compat.has(feature):
        pytest.skip(f"this release has no {feature}")


@pytest.mark.parametrize(
    ("mode", "override", "message"),
    [
        ("async", "trainer.nnodes=1", "colocated, separate, fully_async"),
        ("colocated", "trainer.total_training_steps=0", "total_training_steps is 0"),
        ("colocated", "+async_training.trainer_name=mien", "Known trainers: .*timeslice"),
        ("colocated", "+ray_pg_extra_resources.trainer_pool.a=1", "pools are global_pool"),
        ("separate", "+rollout.nnodes=0", "rollout.nnodes is 0"),
        ("separate", "+rollout.n_gpus_per_node=3", "3 GPUs .* no multiple of the 2"),
    ],
)
def test_refusals(mode, override, message):
    with pytest.raises(ConfigError, match=message):
        verl_compat.run(job(override), mode=mode)


def test_fsdp_refuses_a_lora_key_that_only_megatron_has():
    config = job()
    choices.put(config, "actor_rollout_ref.model.lora", {"rank": 8, "dropout": 0.1})
    cause = "lora.dropout does not exist" if verl_compat.detect().release < "0.7.0" else "Only Megatron reads"
    with pytest.raises(ConfigError, match=cause):
        verl_compat.run(config)


def test_megatron_refuses_the_lora_key_of_fsdp():
    config = build(overrides=["actor_rollout_ref.rollout.name=vllm"], config_name="ppo_megatron_trainer").config
    choices.put(config, "actor_rollout_ref.model.lora_rank", 8)
    with pytest.raises(ConfigError, match="would train all the weights"):
        verl_compat.run(config)


def test_a_reward_model_is_refused_where_the_wheel_has_no_router():
    if verl_compat.detect().release not in ("0.7.0", "0.7.1") or lookup.exists("verl.experimental.reward_loop.router"):
        pytest.skip("this verl needs no router, or has it")
    with pytest.raises(UnavailableError, match="router"):
        verl_compat.run(job("reward_model.enable=true"))


def test_sglang_is_refused_with_a_uvicorn_that_would_close_its_port(monkeypatch):
    if verl_compat.detect().release > "0.7.0":
        pytest.skip("this release works with any uvicorn")
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.41.0" if name == "uvicorn" else version(name))
    with pytest.raises(ConfigError, match=r"pip install 'uvicorn<0\.41'"):
        verl_compat.run(job("actor_rollout_ref.rollout.name=sglang", "actor_rollout_ref.rollout.mode=async"))


def test_remax_is_refused_where_it_would_have_no_baseline():
    needs("fully_async")
    with pytest.raises(ConfigError, match="no greedy baseline"):
        verl_compat.run(job("algorithm.adv_estimator=remax"), mode="fully_async")


@pytest.mark.parametrize("config", [{}, OmegaConf.create({"trainer": {}}), None])
def test_a_config_must_be_complete(config):
    with pytest.raises(ConfigError, match="complete config"):
        verl_compat.run(config)


def test_a_reward_key_that_this_release_ignores_is_refused():
    config = job()
    if "reward" not in config:
        pytest.skip("this release reads the old key")
    config.custom_reward_function.path = "mine.py"

    with pytest.raises(ConfigError, match="custom_reward_function"):
        verl_compat.run(config)


def test_fully_async_is_refused_where_verl_lacks_it(refused):
    if verl_compat.has("fully_async"):
        pytest.skip("this release has it")
    with refused(UnavailableError, match=r"wheels from 0.8.0"):
        verl_compat.run(job(), mode="fully_async")


def test_the_named_trainer_is_never_dropped(monkeypatch):
    class Locked(Trainer):
        pass

    class Further(Locked):
        pass

    monkeypatch.setitem(base._registered, "locked", Locked)
    config = job("+async_training.trainer_name=locked")

    assert launch.choose(None, config, "colocated") is Locked
    assert launch.choose(Further, config, "colocated") is Further
    with pytest.raises(ConfigError, match="selects Locked, but run was given Trainer"):
        verl_compat.run(config, Trainer)
    with pytest.raises(TypeError, match=r"must be a verl_compat.Trainer"):
        verl_compat.run(config, dict)


def test_a_fully_async_step_is_the_same_batch_as_elsewhere():
    needs("fully_async")
    config = modes.for_mode(job("data.train_batch_size=512", "+async_training.staleness_threshold=1"), "fully_async")

    assert config.async_training.require_batches * config.actor_rollout_ref.actor.ppo_mini_batch_size == 512
    assert config.async_training.trigger_parameter_sync_step == 1
    assert config.rollout.total_rollout_steps is None
    with pytest.raises(ConfigError, match="whole mini-batches"):
        modes.for_mode(job("data.train_batch_size=300"), "fully_async")
    with pytest.raises(ConfigError, match="100 prompts would end the run"):
        modes.for_mode(job("+rollout.total_rollout_steps=100", "trainer.total_training_steps=2"), "fully_async")


def test_switching_to_engine_workers_keeps_the_gradient_clip():
    needs("checkpoint_engine")
    needs("legacy_workers")
    config = modes.for_mode(job("actor_rollout_ref.actor.grad_clip=0.25"), "separate")

    assert config.trainer.use_legacy_worker_impl == "disable"
    assert config.actor_rollout_ref.actor.optim.clip_grad == 0.25


def test_an_old_megatron_checkpoint_is_refused_where_it_cannot_load(tmp_path):
    needs("v1_trainer")
    (tmp_path / "global_step_7/actor/dist_ckpt").mkdir(parents=True)
    (tmp_path / "global_step_7/actor/dist_ckpt/common.pt").touch()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7\n")

    with pytest.raises(ConfigError, match=r"migrate_megatron_checkpoint_layout.py"):
        verl_compat.run(job(f"trainer.default_local_dir='{tmp_path}'"))


def test_lora_under_megatron_has_a_reference_model_where_the_adapter_cannot_be_turned_off():
    from verl_compat.installed import choices

    release = verl_compat.detect().release
    if release < "0.7.0":
        pytest.skip("this release has no LoRA under Megatron")
    config = build(overrides=["actor_rollout_ref.model.lora.rank=8"], config_name="ppo_megatron_trainer").config
    assert choices.ref_is_base_model(config) == (release != "0.7.0")
