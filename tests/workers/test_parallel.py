"""A model that is split between ranks gives the same numbers, and the same files, as a whole one."""

import copy

import pytest
from sequences import log_probs, plain_log_probs, random_batch

from verl_compat import Workers, detect

pytestmark = [pytest.mark.cluster, pytest.mark.full]
ACTOR, EMBEDDING = "actor_rollout_ref.actor", "model.embed_tokens.weight"
ON_TWO_GPUS = "actor_rollout_ref.hybrid_engine=false", "trainer.n_gpus_per_node=2", "algorithm.adv_estimator=gae"
# bfloat16 alone gives up to 0.03.
CLOSE = {"atol": 0.04, "rtol": 0}


@pytest.mark.engines
def test_a_tied_megatron_critic_with_two_stages_saves_its_embedding(cpu_cluster, tiny_job, tmp_path):
    import torch
    from safetensors.torch import load_file

    def stored(folder):
        return {name: weight for file in folder.rglob("*.safetensors") for name, weight in load_file(file).items()}

    stages = [f"{role}.megatron.pipeline_model_parallel_size=2" for role in (ACTOR, "critic")]
    # Up to 0.8.0 a critic is saved only in Megatron's own format, unless it is asked for in this one too.
    also = ["critic.checkpoint.save_contents=[model,optimizer,extra,hf_model]"] if detect().release < "0.9" else []
    config, batch = tiny_job(*ON_TWO_GPUS, *stages, *also, strategy="megatron"), random_batch()
    with Workers.create(config) as workers:
        workers.save(tmp_path / "saved")
        for role in ("actor", "critic"):
            embedding = stored(tmp_path / "saved" / role)[EMBEDDING]
            torch.testing.assert_close(embedding, stored(tmp_path / "model")[EMBEDDING].to(embedding.dtype))
        assert stored(tmp_path / "saved/critic")["lm_head.weight"].shape == (1, embedding.size(1))

        batch = batch.union(workers.log_probs(batch)).union(workers.values(batch))
        torch.testing.assert_close(batch.batch["old_log_probs"], plain_log_probs(config, batch), **CLOSE)
        assert workers.update_actor(batch)["actor/grad_norm"] > 0
        assert workers.update_critic(batch)["critic/grad_norm"] > 0
        assert not workers.values(batch).batch["values"].equal(batch.batch["values"])
        workers.load(tmp_path / "saved")
        assert workers.values(batch).batch["values"].equal(batch.batch["values"])
        assert log_probs(workers, batch).equal(batch.batch["old_log_probs"])


def test_ulysses_changes_neither_log_probs_nor_gradients(cpu_cluster, tiny_job):
    import torch

    flash = [
        f"++{model}.model.override_config.{mark}attn_implementation=flash_attention_2"
        for model in ("actor_rollout_ref", "critic")
        for mark in ("", "_")
    ]

    def train(*overrides):
        config, batch = tiny_job(*ON_TWO_GPUS, *flash, *overrides), random_batch()
        with Workers.create(config) as workers:
            batch = batch.union(workers.log_probs(batch)).union(workers.values(batch))
            assert workers.update_critic(copy.deepcopy(batch))["critic/grad_norm"] > 0
            return batch.batch["old_log_probs"], workers.update_actor(batch)["actor/grad_norm"], config

    whole, whole_norm, config = train()
    split, split_norm, _ = train(*(f"{role}.ulysses_sequence_parallel_size=2" for role in (ACTOR, "critic")))
    torch.testing.assert_close(whole, plain_log_probs(config, random_batch()), **CLOSE)
    torch.testing.assert_close(split, whole, atol=0.005, rtol=0)
    assert split_norm == pytest.approx(whole_norm, rel=0.02)
