"""`Workers` and `Rollout` on real vLLM."""

import asyncio
import os
import sys
from functools import partial

import pytest

import verl_compat
from verl_compat import Rollout, Workers
from verl_compat.errors import ConfigError

pytestmark = [pytest.mark.cluster, pytest.mark.engines]
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{section}" for section in ("actor", "model", "rollout"))
NO_ROLLOUT = "actor_rollout_ref.hybrid_engine=false"
full = partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture
def job(tiny_job):
    return partial(tiny_job, "trainer.total_training_steps=null", rollout="vllm")


@pytest.mark.parametrize("strategy", ["megatron", full("fsdp2"), full("fsdp")])
@pytest.mark.sampled("0.6.1")
def test_a_second_rollout_serves_a_loaded_checkpoint(loop, job, tmp_path, strategy):
    config = job(strategy=strategy)
    with Workers.create(config) as workers:
        with Rollout.create(config, workers) as rollout:
            loop.step(workers, rollout)
            workers.save(tmp_path / "saved")
            saved = loop.sample(rollout)
            loop.step(workers, rollout)
            with pytest.raises(ConfigError, match="already have an open Rollout"):
                Rollout.create(config, workers)
            with pytest.raises(ConfigError, match="one set of servers"):
                Rollout.create(config)
        workers.load(tmp_path / "saved")
        assert loop.matches(workers, saved)
        with Rollout.create(config, workers) as rollout:
            loop.step(workers, rollout)


@pytest.mark.full
def test_a_second_rollout_gets_the_base_model_under_its_adapter(loop, job):
    config = job(f"{MODEL}.lora_rank=8", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.optim.lr=0.02")
    with Workers.create(config) as workers:
        with Rollout.create(config, workers) as rollout:
            untrained = loop.sample(rollout)
        for _ in range(3):
            workers.update_actor(loop.ready_to_train(workers, untrained))
        assert not loop.matches(workers, untrained)
        with Rollout.create(config, workers) as rollout:
            assert loop.matches(workers, loop.sample(rollout))


@pytest.mark.sampled("0.6.1")
def test_a_vllm_inside_the_workers_keeps_its_settings(loop, job):
    if verl_compat.detect().release > "0.7.0":
        pytest.skip("each Rollout starts a vLLM of its own")
    with Workers.create(job()) as workers:
        Rollout.create(job(), workers).close()
        with pytest.raises(ConfigError, match=r"cannot change .*max_num_seqs\. Keep it at 16"):
            Rollout.create(job(f"{ROLLOUT}.max_num_seqs=8"), workers)
        with Rollout.create(job(f"{ROLLOUT}.n=2"), workers) as rollout:
            assert loop.matches(workers, loop.sample(rollout))


@pytest.mark.sampled("0.7.1")
def test_the_strategies_agree_on_a_batch_from_a_rollout_without_workers(loop, job):
    with Rollout.create(job()) as rollout:
        batch = loop.sample(rollout)
    norms = []
    for strategy in ("fsdp2", "fsdp", "megatron"):
        with Workers.create(job(NO_ROLLOUT, strategy=strategy)) as workers:
            assert loop.matches(workers, batch)
            norms.append(workers.update_actor(loop.ready_to_train(workers, batch))["actor/grad_norm"])
    assert max(norms) < 1.02 * min(norms)


@pytest.mark.parametrize("workers", ["auto", full("disable")])
def test_megatrons_critic_and_a_save_in_the_background(loop, job, tmp_path, workers):
    config = job("algorithm.adv_estimator=gae", f"{ACTOR}.checkpoint.async_save=true", strategy="megatron")
    if workers == "disable":
        if not verl_compat.detect().release.startswith("0.7"):
            pytest.skip("only 0.7 has two kinds of workers")
        config.trainer.use_legacy_worker_impl = workers
    with pytest.warns(verl_compat.VerlCompatWarning, match="async_save"):
        rollout = verl_compat.init_agent_loop_manager(config)
    with rollout:
        workers = rollout.workers
        batch = loop.ready_to_train(workers, loop.sample(rollout))
        assert loop.matches(workers, batch)
        batch = batch.union(workers.values(batch))
        assert batch.batch["values"].shape == batch.batch["responses"].shape
        batch.batch["returns"] = batch.batch["advantages"]
        assert workers.update_critic(batch)["critic/grad_norm"] > 0
        workers.save(tmp_path / "saved")
        saved = workers.values(batch).batch["values"]
        workers.update_actor(batch)
        workers.update_critic(batch)
        workers.load(tmp_path / "saved")
        assert loop.matches(workers, batch)
        assert workers.values(batch).batch["values"].equal(saved)


def test_requests_of_one_conversation_run_side_by_side_and_the_prefix_cache_can_be_off(cpu_cluster, job):
    import ray

    async def ask(client):
        params = {"temperature": 1.0}
        requests = (client.generate("same", prompt_ids=[index] * 4, sampling_params=dict(params)) for index in range(4))
        return await asyncio.wait_for(asyncio.gather(*requests), 60)

    with Rollout.create(job(f"{ROLLOUT}.enable_prefix_caching=false")) as rollout:
        assert all(response.token_ids for response in asyncio.run(ask(rollout.client)))
        server = ray.get_actor("vllm_server_0_0")
        caches = server.__ray_call__.remote(lambda server: server.engine.vllm_config.cache_config.enable_prefix_caching)
        assert ray.get(caches) is False
        # Nothing in the cluster sets it, and without it vLLM 0.10 would not have started.
        asked = server.__ray_call__.remote(lambda _: os.environ.get("VLLM_USE_V1"))
        assert ray.get(asked) == "1" or not hasattr(sys.modules["vllm.envs"], "VLLM_USE_V1")


@pytest.mark.sampled("0.7.1")
def test_an_embedding_that_is_larger_than_the_bucket(loop, job, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if verl_compat.detect().release > "0.7.1":
        pytest.skip("verl sends such a weight by CUDA IPC, which needs a GPU")
    tiny, wide = job().actor_rollout_ref.model.path, tmp_path / "wide"
    model = AutoModelForCausalLM.from_pretrained(tiny)
    model.resize_token_embeddings(20_480)
    model.save_pretrained(wide)
    AutoTokenizer.from_pretrained(tiny).save_pretrained(wide)
    with verl_compat.init_agent_loop_manager(
        job(f"{ROLLOUT}.update_weights_bucket_megabytes=1", model=wide)
    ) as rollout:
        batch = loop.sample(rollout)
        # vLLM never samples the added tokens, so it spreads their share over the others.
        shift = batch.batch["rollout_log_probs"] - rollout.workers.log_probs(batch).batch["old_log_probs"]
        assert shift[batch.batch["response_mask"] == 1].std() < 0.05
