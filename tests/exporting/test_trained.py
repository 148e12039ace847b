"""An exported model gives the log-probs of the workers that trained it."""

import pytest
from sequences import log_probs, plain_log_probs, random_batch

from verl_compat import Workers, detect, export

pytestmark = pytest.mark.cluster
ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
LORA = f"{MODEL}.lora_rank=4", f"{MODEL}.lora_alpha=24"
HF_MODEL, TWO_GPUS = f"{ACTOR}.checkpoint.save_contents=[model,hf_model]", "trainer.n_gpus_per_node=2"


def trained(config, folder):
    """Saves into `folder`, and returns a check for a model's folder."""
    import torch

    with Workers.create(config) as workers:
        batch = random_batch()
        batch = batch.union(workers.log_probs(batch))
        for _ in range(2):
            workers.update_actor(batch)
        workers.save(folder)
        after = log_probs(workers, batch)
    assert (after - batch.batch["old_log_probs"]).abs().max() > 0.15

    def check(model):
        config.actor_rollout_ref.model.path = str(model)
        # bfloat16 alone gives up to 0.03.
        torch.testing.assert_close(plain_log_probs(config, batch), after, atol=0.04, rtol=0)

    return check


@pytest.mark.parametrize(
    ("strategy", "overrides"),
    [
        pytest.param("fsdp2", (*LORA, HF_MODEL), marks=pytest.mark.sampled("0.9.1"), id="fsdp2 with LoRA"),
        pytest.param("fsdp2", (TWO_GPUS, HF_MODEL), marks=pytest.mark.full, id="fsdp2"),
        pytest.param("fsdp", (TWO_GPUS, *LORA, HF_MODEL), marks=pytest.mark.full, id="fsdp with LoRA"),
        pytest.param("megatron", (), marks=[pytest.mark.full, pytest.mark.engines], id="megatron"),
    ],
)
def test_an_export_gives_the_workers_log_probs(strategy, overrides, cpu_cluster, tiny_job, tmp_path):
    check = trained(tiny_job("actor_rollout_ref.hybrid_engine=false", *overrides, strategy=strategy), tmp_path / "step")

    # transformers 5 would compute in the bfloat16 that Megatron stores.
    check(export(tmp_path / "step", tmp_path / "whole", dtype="float32"))
    if LORA[0] in overrides:
        # transformers finds the first model by the adapter's config.
        check(export(tmp_path / "step", tmp_path / "adapter", lora="adapter"))
    if HF_MODEL in overrides:
        check(tmp_path / "step/actor/huggingface")


@pytest.mark.full
@pytest.mark.engines
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_megatrons_own_format_gives_the_weights_that_verl_gathers(split, cpu_cluster, tiny_job, tmp_path):
    import torch
    from safetensors.torch import load_file

    if detect().release >= "0.8":
        pytest.skip("from 0.8.0 Megatron always has a bridge, which saves transformers' format")
    own = f"{ACTOR}.megatron.use_mbridge=false", f"{ACTOR}.megatron.{split}_model_parallel_size=2"
    config = tiny_job("actor_rollout_ref.hybrid_engine=false", TWO_GPUS, HF_MODEL, *own, strategy="megatron")
    check = trained(config, tmp_path / "step")
    (tmp_path / "step/actor/huggingface/model.safetensors").rename(gathered := tmp_path / "gathered")

    check(export(tmp_path / "step", tmp_path / "whole"))
    ours, theirs = load_file(tmp_path / "whole/model.safetensors"), load_file(gathered)
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=0, rtol=0)


@pytest.mark.full
@pytest.mark.engines
def test_a_checkpoint_in_only_megatrons_format_has_all_that_an_export_needs(cpu_cluster, tiny_job, tmp_path):
    from verl_compat.cluster import shipping

    def use_own_format(worker):
        (manager,) = (value for value in vars(worker.actor.engine).values() if hasattr(value, "should_save_model"))
        manager.use_dist_checkpointing = True

    if detect().release < "0.9":
        pytest.skip("earlier releases always save the config and the tokenizer")
    # Such a job can start only from a model in that format.
    with Workers.create(tiny_job("actor_rollout_ref.hybrid_engine=false", strategy="megatron")) as workers:
        shipping.run_in(workers.actor, use_own_format, role="actor")
        workers.save(tmp_path / "first")
    own = "use_dist_checkpointing=true", f"dist_checkpointing_path='{tmp_path}/first/actor/model/dist_ckpt'"
    settings = "actor_rollout_ref.hybrid_engine=false", *(f"{ACTOR}.megatron.{setting}" for setting in own)
    check = trained(tiny_job(*settings, strategy="megatron"), tmp_path / "step")

    assert not list((tmp_path / "step").rglob("*.safetensors"))
    check(export(tmp_path / "step", tmp_path / "whole", dtype="float32"))
