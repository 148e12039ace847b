"""The other ways to build a rollout, and that closing one gives everything back."""

import multiprocessing
from pathlib import Path

import pytest
from reward_model import write_reward_model

import verl_compat
from verl_compat.errors import ConfigError, UnavailableError, VerlCompatError, WeightSyncError
from verl_compat.installed import lookup

pytestmark = pytest.mark.cluster


def assert_nothing_is_left():
    import ray

    assert ray.available_resources()["GPU"] == 4
    assert ray.util.list_named_actors() == []
    assert not any(process.join(5) or process.is_alive() for process in multiprocessing.active_children())


@pytest.mark.sampled("0.6.1", "0.7.1")
def test_standalone_replicas_serve_the_model_on_disk(cpu_cluster, tiny_job, tiny_prompts):
    import ray
    import torch
    from safetensors.torch import load_file

    config = tiny_job("trainer.n_gpus_per_node=2")
    with verl_compat.Rollout.create(config) as rollout:
        assert len(set(rollout.addresses)) == 2
        assert ray.available_resources()["GPU"] == 2
        rollout.sleep()
        assert rollout.generate_sequences(tiny_prompts(config, 3)).batch["rm_scores"].shape == (3, 8)
        served = ray.get(cpu_cluster.servers()[0].weights.remote())
        stored = load_file(Path(config.actor_rollout_ref.model.path) / "model.safetensors")
        assert all(torch.equal(served[name], tensor) for name, tensor in stored.items())
        with pytest.raises(WeightSyncError, match="standalone"):
            rollout.sync_weights(1)
    assert_nothing_is_left()
    with pytest.raises(VerlCompatError, match="closed"):
        rollout.generate_sequences(tiny_prompts(config, 1))


@pytest.mark.sampled("0.9.1")
def test_a_worker_group_of_the_callers_outlives_its_rollouts(cpu_cluster, tiny_job, tiny_prompts):
    from ray import cloudpickle

    def sent(value):
        return cloudpickle.loads(cloudpickle.dumps(value))

    config = tiny_job("actor_rollout_ref.rollout.free_cache_engine=false")
    with verl_compat.Workers.create(config) as workers:
        for _ in range(2):
            with verl_compat.Rollout.create(config, workers.actor) as rollout:
                with sent(rollout) as borrowed:
                    borrowed.sync_weights(1)
                batch = rollout.generate_sequences(tiny_prompts(config, 4))
        with sent(workers) as borrowed:
            assert len(borrowed.log_probs(batch)) == 4
        gap = workers.log_probs(batch).batch["old_log_probs"].exp() - batch.batch["rollout_log_probs"].exp()
        assert (gap * batch.batch["response_mask"]).abs().max() < 1e-3
    assert_nothing_is_left()


@pytest.mark.sampled("0.8.0")
def test_a_failed_start_leaves_nothing_behind(cpu_cluster, tiny_job):
    import ray

    with pytest.raises(ConfigError, match="needs 8 more GPUs, and the Ray cluster has 4 free"):
        verl_compat.init_agent_loop_manager(tiny_job("trainer.nnodes=2", "trainer.n_gpus_per_node=4"))
    config = tiny_job("+actor_rollout_ref.rollout.engine_kwargs.cpu.no_such_control=1")
    for start in (verl_compat.init_agent_loop_manager, verl_compat.Rollout.create):
        with pytest.raises(ray.exceptions.RayError, match="no_such_control"):
            start(config)
        assert ray.available_resources()["GPU"] == 4


def reward_model_job(tiny_job, folder, own_pool, *more):
    """A job whose reward model gives every response 2.5."""
    write_reward_model(tiny_job().actor_rollout_ref.model.path, folder)
    settings = ["reward_model.enable=true", f"reward_model.model.path={folder}", "custom_reward_function.path=null"]
    if own_pool:
        settings += [f"reward_model.{key}=1" for key in ("nnodes", "n_gpus_per_node")]
        settings += ["reward_model.enable_resource_pool=true"]
    if lookup.exists("verl.workers.fsdp_workers:RewardModelWorker"):
        settings += ["reward_model.strategy=fsdp2", "reward_model.micro_batch_size_per_gpu=2"]
        if "use_reward_loop" in tiny_job().reward_model:
            settings += ["reward_model.use_reward_loop=false"]
    else:
        settings += ["reward_model.rollout.name=cpu", "reward_model.rollout.tensor_model_parallel_size=1"]
    return tiny_job(*settings, *more)


@pytest.mark.parametrize(
    "own_pool",
    [
        pytest.param(False, id="shared", marks=pytest.mark.sampled("0.6.1", "0.7.1")),
        pytest.param(True, id="own-pool", marks=pytest.mark.sampled("0.8.0")),
    ],
)
def test_a_reward_model_scores_the_batch(cpu_cluster, tiny_job, tiny_prompts, tmp_path, own_pool, refused):
    import ray

    config = reward_model_job(tiny_job, tmp_path / "reward_model", own_pool)
    if "reward" in config and not lookup.exists("verl.experimental.reward_loop.router.naive_router"):
        with refused(UnavailableError, match="wheel leaves out"):
            verl_compat.init_agent_loop_manager(config)
    else:
        with verl_compat.init_agent_loop_manager(config) as rollout:
            assert ray.available_resources()["GPU"] == 3 - own_pool
            for _ in range(2):
                scores = rollout.generate_sequences(tiny_prompts(config, 3)).batch["rm_scores"]
                assert scores.sum(-1).tolist() == pytest.approx([2.5] * 3, abs=0.02)
    assert_nothing_is_left()


ASKING_FUNCTION = """
import aiohttp

async def compute_score(solution_str, reward_router_address, **_):
    async with aiohttp.ClientSession() as session:
        answer = await session.post(f"http://{reward_router_address}/classify", json={"input": "A" + solution_str})
        return 2 * (await answer.json())["data"][0]["probs"][0]
"""


@pytest.mark.full
def test_a_reward_function_can_ask_the_model(cpu_cluster, tiny_job, tiny_prompts, tmp_path):
    if not lookup.exists("verl.experimental.reward_loop.router.naive_router"):
        pytest.skip("this wheel has no router")
    (function := tmp_path / "ask.py").write_text(ASKING_FUNCTION)
    config = reward_model_job(tiny_job, tmp_path / "reward_model", True, f"custom_reward_function.path={function}")
    with verl_compat.init_agent_loop_manager(config) as rollout:
        scores = rollout.generate_sequences(tiny_prompts(config, 2)).batch["rm_scores"]
        assert scores.sum(-1).tolist() == pytest.approx([5, 5], abs=0.02)
    assert_nothing_is_left()


@pytest.mark.sampled("0.7.0")
def test_scores_come_even_with_the_reward_loop_off(cpu_cluster, tiny_job, tiny_prompts):
    if verl_compat.detect().release != "0.7.0":
        pytest.skip("only 0.7.0 has the switch")
    config = tiny_job("reward_model.use_reward_loop=false")
    with verl_compat.Rollout.create(config) as rollout:
        assert rollout.generate_sequences(tiny_prompts(config, 4)).batch["rm_scores"].sum() > 0
