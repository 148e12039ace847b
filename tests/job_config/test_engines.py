"""Which settings are changed, on which releases, so that verl does what the config says."""

import json
import warnings

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.config.tree import flatten
from verl_compat.job_config import engines

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
SERVERS = {f"{ROLLOUT}.mode": "async"}
SGLANG = {f"{ROLLOUT}.name": "sglang", f"{ROLLOUT}.free_cache_engine": False}
LORA = {f"{MODEL}.lora_rank": 8}
NO_CACHE = {f"{ROLLOUT}.enable_prefix_caching": False}
CACHE_FLAG = {f"{ROLLOUT}.engine_kwargs.vllm.no_enable_prefix_caching": True}
WARM = {f"{ROLLOUT}.temperature": 0.7, f"{ROLLOUT}.calculate_log_probs": True}
SAVES = {f"{ACTOR}.checkpoint.async_save": True}


def changes(adjust, config, **options):
    before = flatten(OmegaConf.to_container(config))
    OmegaConf.set_struct(config, True)
    adjust(config, **options)
    return {key: value for key, value in flatten(OmegaConf.to_container(config)).items() if before.get(key) != value}


@pytest.mark.parametrize(
    ("release", "given", "changed"),
    [
        ("0.6.1", SERVERS, {}),
        ("0.6.1", SERVERS | LORA, {f"{ROLLOUT}.load_format": "auto"}),
        ("0.6.1", SERVERS | LORA | {f"{ROLLOUT}.load_format": "safetensors"}, {}),
        ("0.6.0", SERVERS | LORA, {}),
        ("0.8.0", LORA, {}),
        ("0.6.1", NO_CACHE, {}),
        ("0.6.1", NO_CACHE | SERVERS, CACHE_FLAG),
        ("0.9.0", {f"{ROLLOUT}.engine_kwargs.vllm.enable_prefix_caching": False}, CACHE_FLAG),
        ("0.9.1", NO_CACHE, {}),
        ("0.8.0", NO_CACHE | SGLANG, {}),
        ("0.8.0", SAVES, {}),
        ("0.9.1", {f"{ROLLOUT}.val_kwargs.temperature": 0.7}, {f"{ROLLOUT}.val_kwargs.temperature": 0}),
        ("0.9.1", {f"{ROLLOUT}.val_kwargs.temperature": 0.7, f"{ROLLOUT}.val_kwargs.do_sample": True}, {}),
        ("0.6.1", {"trainer.val_only": True, "trainer.val_before_train": False}, {"trainer.val_before_train": True}),
        ("0.9.1", {"data.val_max_samples": 9}, {"data.seed": 67280421310721}),
        ("0.9.1", {"data.train_max_samples": 9, "verl_compat.like": "0.6.0"}, {"data.seed": 1}),
        ("0.9.1", {"data.train_max_samples": 9, "data.seed": 0}, {}),
        ("0.6.1", WARM, {f"{ROLLOUT}.engine_kwargs.vllm.logprobs_mode": "processed_logprobs"}),
        ("0.6.1", WARM | {"verl_compat.like": "installed"}, {}),
        ("0.9.1", WARM, {}),
        ("0.9.1", WARM | {"verl_compat.like": "0.6.1"}, {f"{ROLLOUT}.logprobs_mode": "raw_logprobs"}),
        ("0.8.0", {f"{MODEL}.lora.rank": 8}, {f"{MODEL}.lora_rank": 8, f"{MODEL}.lora_alpha": 32}),
    ],
)
def test_every_job(catalogued_job, release, given, changed):
    assert changes(engines.adjust, catalogued_job(release, given)) == changed


@pytest.mark.parametrize(
    ("release", "given", "changed"),
    [
        ("0.6.1", LORA, NO_CACHE),
        ("0.7.0", {}, {}),
        ("0.7.0", SGLANG, {}),
        ("0.7.1", SGLANG, {f"{ROLLOUT}.free_cache_engine": True}),
        ("0.8.0", SGLANG, {}),
        ("0.7.1", LORA, {f"{MODEL}.lora.merge": True}),
    ],
)
def test_servers_on_their_own_gpus(catalogued_job, release, given, changed):
    assert changes(engines.adjust_for_own_gpus, catalogued_job(release, given)) == changed


def test_servers_get_each_rows_messages(catalogued_job):
    assert changes(engines.use_servers, catalogued_job("0.6.1")) == SERVERS | {"data.return_raw_chat": True}


@pytest.mark.parametrize(
    ("release", "given", "options", "kept"),
    [
        ("0.7.1", {}, {"verl_loop": True}, True),
        ("0.7.1", {}, {}, False),
        ("0.7.1", {"trainer.use_legacy_worker_impl": "disable"}, {"verl_loop": True}, False),
        ("0.7.0", {}, {"verl_loop": True}, False),
    ],
)
def test_megatron_saves_in_the_background_only_where_that_finishes(catalogued_job, release, given, options, kept):
    config = catalogued_job(release, SAVES | {f"{ROLLOUT}.name": "a plug-in"} | given, "megatron")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engines.adjust(config, **options)

    assert config.actor_rollout_ref.actor.checkpoint.async_save is kept
    assert any("async_save" in str(warning.message) for warning in caught) is not kept


def test_sglang_servers_are_refused_with_a_uvicorn_that_closes_their_port(catalogued_job, monkeypatch, tmp_path):
    (tmp_path / "uvicorn-0.41.dist-info").mkdir()
    (tmp_path / "uvicorn-0.41.dist-info/METADATA").write_text("Name: uvicorn\nVersion: 0.41\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert changes(engines.adjust, catalogued_job("0.7.1", SGLANG)) == {}
    assert changes(engines.adjust, catalogued_job("0.6.1", SGLANG)) == {}
    with pytest.raises(ConfigError, match="uvicorn"):
        engines.adjust(catalogued_job("0.7.0", SGLANG))


@pytest.mark.verl
@pytest.mark.sampled("0.7.1")
@pytest.mark.parametrize("nested", [False, True], ids=["text", "multimodal"])
@pytest.mark.parametrize(("workers", "megabytes"), [("auto", 12288), ("disable", 6144)])
def test_a_bucket_of_0_7_1_grows_to_hold_the_embedding(catalogued_job, tmp_path, nested, workers, megabytes):
    sizes = {"vocab_size": 3 * 2**20, "hidden_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": sizes} if nested else sizes))
    given = {f"{MODEL}.path": str(tmp_path), f"{ACTOR}.strategy": "fsdp2", "trainer.use_legacy_worker_impl": workers}

    changed = changes(engines.adjust, catalogued_job("0.7.1", given))

    assert changed == {f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": megabytes}


@pytest.mark.verl
def test_the_seed_of_a_subset_keeps_the_order_of_a_job_with_no_seed():
    import numpy
    import torch

    assert torch.Generator().initial_seed() == engines._TORCH_SEED
    assert len(numpy.random.default_rng(engines._TORCH_SEED).choice(9, size=3, replace=False)) == 3


def test_rollout_correction_is_refused_with_a_vllm_that_has_only_raw_log_probs(catalogued_job, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"vllm": "0.10.0"}.get)
    with pytest.raises(ConfigError, match=r"vLLM 0\.10\.2 or later"):
        engines.adjust(catalogued_job("0.6.1", WARM | {"algorithm.rollout_correction.rollout_is": "token"}))


NO_CHUNKS = SERVERS | {f"{ROLLOUT}.enable_chunked_prefill": False, f"{ROLLOUT}.max_num_batched_tokens": 8192}
LONG = {f"{ROLLOUT}.prompt_length": 1000, f"{ROLLOUT}.response_length": 9000}
SHORT = {f"{ROLLOUT}.prompt_length": 512, f"{ROLLOUT}.response_length": 512}


@pytest.mark.parametrize(
    ("release", "context", "given", "length", "batch"),
    [
        ("0.6.1", 262_144, LONG, None, 10_000),
        ("0.7.0", 4096, SHORT, None, 8192),
        ("0.8.0", 262_144, SHORT, 8192, 8192),
        ("0.8.0", 262_144, LONG, 10_000, 10_000),
        ("0.8.0", 9000, LONG, None, 9000),
        ("0.8.0", None, SHORT | {f"{ROLLOUT}.max_model_len": 20_000}, 20_000, 20_000),
        ("0.8.0", 2048, LONG | {f"{MODEL}.override_config.max_position_embeddings": 65_536}, 10_000, 10_000),
        ("0.9.1", 262_144, SHORT, 8192, 8192),
    ],
)
@pytest.mark.filterwarnings("error::verl_compat.VerlCompatWarning")
def test_without_chunks_a_batch_fits_the_job(catalogued_job, monkeypatch, release, context, given, length, batch):
    monkeypatch.setattr(engines, "_model_sizes", lambda _: {"max_position_embeddings": context})
    config = catalogued_job(release, NO_CHUNKS | given)
    changed, rollout = changes(engines.adjust, config), config.actor_rollout_ref.rollout

    assert (rollout.max_model_len, rollout.max_num_batched_tokens) == (length, batch)
    assert (f"{ROLLOUT}.engine_kwargs.vllm.no_enable_chunked_prefill" in changed) == (release != "0.9.1")


@pytest.mark.parametrize(("release", "context"), [("0.7.0", 262_144), ("0.8.0", None), ("0.9.1", None)])
def test_chunks_stay_where_the_length_cannot_be_bounded(catalogued_job, monkeypatch, release, context):
    monkeypatch.setattr(engines, "_model_sizes", lambda _: {"max_position_embeddings": context})
    with pytest.warns(VerlCompatWarning, match="Chunked prefill stays on"):
        changed = changes(engines.adjust, catalogued_job(release, NO_CHUNKS | SHORT))
    assert changed == {f"{ROLLOUT}.enable_chunked_prefill": True}


SIZE, KL, GAE = "ulysses_sequence_parallel_size", {f"{ACTOR}.use_kl_loss": True}, {"algorithm.adv_estimator": "gae"}


@pytest.mark.parametrize(
    ("release", "size", "model", "key", "needs"),
    [
        ("0.6.0", f"{ACTOR}.{SIZE}", MODEL, "_attn_implementation", {}),
        ("0.9.1", f"{ACTOR}.fsdp_config.{SIZE}", MODEL, "attn_implementation", {}),
        ("0.8.0", f"actor_rollout_ref.ref.fsdp_config.{SIZE}", MODEL, "attn_implementation", KL),
        ("0.7.0", f"critic.model.fsdp_config.{SIZE}", "critic.model", "attn_implementation", GAE),
        ("0.9.1", f"critic.fsdp.{SIZE}", "critic.model", "attn_implementation", GAE),
    ],
)
def test_ulysses_is_refused_without_flash_attention(catalogued_job, release, size, model, key, needs):
    def adjust(attention, role=needs):
        engines.adjust(catalogued_job(release, {size: 2, f"{model}.override_config.{key}": attention} | role))

    adjust("flash_attention_3")
    if needs:
        adjust("sdpa", role={"algorithm.adv_estimator": "grpo"})
    for attention in ("sdpa", "eager"):
        with pytest.raises(ConfigError, match=f"{key}={attention}.*{size}=1"):
            adjust(attention)
