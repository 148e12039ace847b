"""`run` on real vLLM."""

import json
import tempfile
from functools import partial
from pathlib import Path

import pytest
from reward_model import assert_raw_scores, write_random_reward_model

import verl_compat
from verl_compat.installed import choices

pytestmark = [pytest.mark.cluster, pytest.mark.engines]
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{section}" for section in ("actor", "model", "rollout"))
MODES = ("colocated", "separate", "fully_async")
TWO_STEPS = "trainer.total_training_steps=2"
full = partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture
def job(tiny_job):
    return partial(tiny_job, rollout="vllm")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("strategy", ["fsdp2", full("fsdp"), full("megatron")])
def test_a_shared_system_prompt_is_served_from_the_trained_weights(train, job, long_prompts, mode, strategy):
    assert len(train(job(*long_prompts, strategy=strategy), mode)) == 3


@pytest.mark.parametrize(
    "mode,strategy", [("colocated", "megatron"), full("separate", "fsdp2"), full("colocated", "fsdp")]
)
@pytest.mark.sampled("0.7.1")
def test_tensor_parallel(train, job, mode, strategy):
    sizes = [f"{ROLLOUT}.tensor_model_parallel_size=2", "trainer.n_gpus_per_node=2"]
    if strategy == "megatron":
        sizes.append(f"{ACTOR}.megatron.tensor_model_parallel_size=2")
    assert len(train(job(TWO_STEPS, *sizes, strategy=strategy), mode)) == 2


@pytest.mark.parametrize(
    "mode,strategy,settings",
    [
        ("colocated", "fsdp2", []),
        full("separate", "fsdp2", ["trainer.n_gpus_per_node=2", "rollout.n_gpus_per_node=1"]),
        full("separate", "fsdp", ["trainer.n_gpus_per_node=2", "rollout.n_gpus_per_node=1"]),
        full("colocated", "fsdp", []),
        full("fully_async", "fsdp2", []),
    ],
)
def test_lora(train, job, mode, strategy, settings):
    lora = f"{MODEL}.lora_rank=8", f"{ACTOR}.use_kl_loss=true"
    first, *_, last = train(job(*lora, *settings, strategy=strategy), mode)
    # The reference is the base model, so this is how far the adapter has moved.
    assert abs(first["actor/kl_loss"]) < 1e-4 and last["actor/kl_loss"] > 1e-3


@pytest.mark.full
def test_a_longer_context_than_the_models_file_has(train, job):
    assert len(train(job(TWO_STEPS, f"+{MODEL}.override_config.max_position_embeddings=4096"))) == 2


@pytest.mark.full
def test_lora_merged_and_under_megatrons_keys(train, job):
    config = job(f"{ACTOR}.use_kl_loss=true")
    if verl_compat.detect().release in ("0.6.0", "0.6.1", "0.7.0"):
        pytest.skip("this release has no lora.merge")
    choices.put(config, f"{MODEL}.lora", {"rank": 8, "merge": True})
    # Were all the weights trained, the actor would equal itself without an adapter, or have none to turn off.
    assert train(config)[-1]["actor/kl_loss"] > 1e-3


@pytest.mark.parametrize(
    "mode,strategy",
    [
        ("separate", "megatron"),
        *(full(mode, strategy) for mode, strategy in zip(MODES, ("fsdp", "fsdp2", "fsdp2"), strict=True)),
        full("colocated", "megatron"),
    ],
)
def test_a_critic(train, job, mode, strategy):
    steps = train(job(TWO_STEPS, "algorithm.adv_estimator=gae", strategy=strategy), mode)
    assert all(step["critic/grad_norm"] > 0 for step in steps)


@pytest.mark.parametrize("strategy", ["fsdp", full("fsdp2"), full("megatron")])
@pytest.mark.sampled("0.6.1")
def test_save_and_resume(train, job, strategy):
    saving = ["trainer.save_freq=1", *([f"{ACTOR}.checkpoint.async_save=true"] if strategy == "megatron" else [])]
    train(job(TWO_STEPS, *saving, strategy=strategy))
    (resumed,) = train(job(*saving, f"{ACTOR}.use_kl_loss=true", strategy=strategy))
    assert resumed["training/global_step"] == 3 and resumed["actor/kl_loss"] > 1e-2


@pytest.mark.full
def test_the_first_samples_after_resuming_lora_have_the_adapter(train, job):
    settings = f"{MODEL}.lora_rank=8", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.optim.lr=0.02", "trainer.save_freq=2"
    train(job(TWO_STEPS, *settings))
    (resumed,) = train(job(*settings))
    assert resumed["actor/kl_loss"] > 1e-2


@pytest.mark.parametrize("strategy", ["fsdp2", full("fsdp"), full("megatron")])
def test_fully_async_keeps_the_steps_between_two_syncs(train, job, strategy):
    section = "megatron" if strategy == "megatron" else "fsdp_config"
    settings = "async_training.trigger_parameter_sync_step=2", f"{ACTOR}.{section}.param_offload=true"
    steps = train(job(*settings, f"{ACTOR}.use_kl_loss=true", strategy=strategy), "fully_async")
    # Had the snapshot rolled the actor back, step 2 would start from the reference policy again.
    assert steps[1]["actor/kl_loss"] > 1e-3


def test_fully_async_is_refused_where_the_wheel_lacks_it(job, refused):
    if verl_compat.has("fully_async"):
        pytest.skip("this wheel has it")
    with refused(verl_compat.UnavailableError, match=r"wheels from 0\.8\.0"):
        verl_compat.run(job(), mode="fully_async")


@pytest.mark.full
def test_fully_async_validates_on_the_trainers_gpus(train, job):
    config = job(TWO_STEPS, "async_training.use_trainer_do_validate=true", "trainer.test_freq=1")
    assert all(any(key.startswith("val-core/") for key in step) for step in train(config, "fully_async"))


@pytest.mark.parametrize("mode", ["colocated", full("separate"), full("fully_async")])
def test_a_reward_model_on_its_own_pool(train, job, tmp_path, refused, mode):
    release = verl_compat.detect().release
    if release <= "0.7.1" and mode != "colocated":
        pytest.skip("this wheel has no reward model for this mode")
    policy, folder = job().actor_rollout_ref.model.path, tmp_path / "reward_model"
    write_random_reward_model(policy, folder)
    keys = {"enable": True, "enable_resource_pool": True, "nnodes": 1, "n_gpus_per_node": 1, "model.path": str(folder)}
    if release == "0.7.0":
        keys["use_reward_loop"] = False
    if release > "0.7.0":
        keys |= {"rollout.name": "vllm", "rollout.tensor_model_parallel_size": 1, "rollout.max_num_seqs": 16}
    else:
        keys |= {"strategy": "fsdp2", "micro_batch_size_per_gpu": 4, "model.input_tokenizer": None}
    settings = [f"reward_model.{key}={json.dumps(value)}" for key, value in keys.items()]
    config = job(TWO_STEPS, "custom_reward_function.path=null", *settings)
    if release == "0.7.1":
        with refused(verl_compat.UnavailableError, match="router"):
            verl_compat.run(config)
        return
    assert_raw_scores(train(config, mode))


@pytest.mark.sampled("0.9.1")
def test_wpi(train, job):
    from verl_compat_adapters.wpi.driver import Driver
    from verl_compat_adapters.wpi.driver_memory import HostMemory

    engine = f"{ROLLOUT}.checkpoint_engine"
    with tempfile.TemporaryDirectory() as sockets, Driver(Path(sockets), HostMemory(), {}):
        config = job(f"{engine}.backend=wpi", f"+{engine}.engine_kwargs.wpi.socket_dir={sockets}")
        assert len(train(config, "separate")) == 3
