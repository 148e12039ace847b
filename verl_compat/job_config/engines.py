"""Changes to a job's config that make the installed verl do what the config says. They change it in place."""

from __future__ import annotations

import math
import warnings
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.catalog import maths
from verl_compat.catalog.releases import read_ranges
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed import choices, traits
from verl_compat.installed.choices import followed_release, put
from verl_compat.installed.detection import detect
from verl_compat.installed.packages import at_least, older_than, version_of
from verl_compat.job_config import expert_lora, tools
from verl_compat.weight_sync import lora
from verl_compat.weight_sync.engines import names_backend

ROLLOUT = "actor_rollout_ref.rollout"
_CONTEXT = "max_position_embeddings"
#: Where under a role the releases keep FSDP's settings.
_FSDP_PARTS = ("", "fsdp_config.", "fsdp.", "model.fsdp_config.")
#: The seed of a new torch.Generator, and so of the shuffled order of a job that sets none.
_TORCH_SEED = 67280421310721
#: With one of these, training reads the rollout's log-probs.
_CORRECTIONS = (
    "rollout_is_threshold",
    *(f"rollout_correction.{key}" for key in ("rollout_is", "rollout_rs", "bypass_mode")),
)


def adjust(config: DictConfig, *, verl_loop: bool = False) -> None:
    """For every job. `verl_loop` says that verl's own colocated or separate trainer drives the workers."""
    lora.fix_keys(config)
    _finish_saves(config, verl_loop)
    _obey_do_sample(config)
    _seed_subsets(config)
    _check_ulysses(config)
    tools.check(config)
    if config.trainer.get("val_only"):
        # verl reads val_only only after this validation, and would train without it.
        put(config, "trainer.val_before_train", True)
    if config.data.truncation not in ("error", "left", "right", "middle"):
        raise ConfigError(f"data.truncation is {config.data.truncation!r}. Choose error, left, right or middle.")
    if config.actor_rollout_ref.actor.get("freeze_vision_tower") and not choices.uses_fsdp(config):
        raise ConfigError("Only FSDP obeys actor_rollout_ref.actor.freeze_vision_tower. Unset it, or train with FSDP.")
    if choices.rollout_name(config) == "vllm":
        _match_log_probs(config)
        expert_lora.check(config, lambda: _model_sizes(config))
        if lora.needs_base_from_disk(config):
            load_from_disk(config)
        _turn_prefix_cache_off(config)
        _turn_chunked_prefill_off(config)
        _share_longer_context(config)
    elif choices.rollout_name(config) == "sglang" and config.actor_rollout_ref.rollout.mode == "async":
        _check_uvicorn()
    # vLLM's servers get their weights in buckets, and so does any rollout from verl's NCCL engine.
    if choices.rollout_name(config) == "vllm" or names_backend(config):
        _fit_largest_weight(config)


def use_servers(config: DictConfig) -> None:
    """Sample through agent loops, which read each row's messages. From 0.7.0 there is no other way."""
    put(config, f"{ROLLOUT}.mode", "async")
    put(config, "data.return_raw_chat", True)


def adjust_for_own_gpus(config: DictConfig) -> None:
    """For servers that have GPUs of their own and get the trainer's weights. It comes before `adjust`."""
    if choices.rollout_name(config) != "sglang":
        if not traits.CLEARS_KV_CACHE:
            # Nothing empties a standalone server's cache here, and it would outlive the weights that filled it.
            put(config, f"{ROLLOUT}.enable_prefix_caching", False)
    elif traits.PUSHES_WEIGHTS and not traits.RELEASES_KV_CACHE:
        # Each sync ends by waking the servers, and SGLang fails unless they slept.
        put(config, f"{ROLLOUT}.free_cache_engine", True)
    if choices.uses_lora(config) and traits.PUSHES_WEIGHTS:
        # A checkpoint engine cannot send an adapter.
        put(config, "actor_rollout_ref.model.lora.merge", True)


def load_from_disk(config: DictConfig) -> None:
    """For servers that never get the whole model, where verl's default would leave them random."""
    rollout = config.actor_rollout_ref.rollout
    if "dummy" in rollout.load_format:
        rollout.load_format = "auto"


def _obey_do_sample(config: DictConfig) -> None:
    """Agent loops read neither key."""
    rollout = config.actor_rollout_ref.rollout
    if not rollout.val_kwargs.do_sample:
        rollout.val_kwargs.temperature = 0
    if not rollout.do_sample and rollout.name != "hf" and rollout.temperature != 0:
        raise ConfigError(
            f"verl's {rollout.name} rollout ignores {ROLLOUT}.do_sample=false, and would sample. Remove it. For the "
            f"likeliest token in training, set {ROLLOUT}.top_k=1."
        )


def _seed_subsets(config: DictConfig) -> None:
    """With no seed, verl draws other rows at each start and each resume."""
    data = config.data
    is_drawn = data.shuffle and any((data.get(f"{split}_max_samples") or 0) > 0 for split in ("train", "val"))
    if is_drawn and data.get("seed") is None:
        release = followed_release(config)
        is_one = release is not None and maths.Rule.DEFAULT_SEED_IS_ONE in maths.maths_of(release).rules
        put(config, "data.seed", 1 if is_one else _TORCH_SEED)


def _check_ulysses(config: DictConfig) -> None:
    """verl joins the ranks' slices of a sequence only in flash attention. In any other, each sees its own alone."""
    shared = "actor_rollout_ref"
    roles = {f"{shared}.actor": shared}
    if choices.needs_reference_policy(config) and not choices.ref_is_base_model(config):
        roles[f"{shared}.ref"] = shared
    if choices.needs_critic(config):
        roles["critic"] = "critic"
    for role, owner in roles.items():
        sizes = (f"{role}.{part}ulysses_sequence_parallel_size" for part in _FSDP_PARTS)
        size = next((key for key in sizes if (OmegaConf.select(config, key) or 1) > 1), None)
        if size is None or OmegaConf.select(config, f"{role}.strategy") not in choices.FSDP:
            continue
        for key in (f"{owner}.model.override_config.{mark}attn_implementation" for mark in ("", "_")):
            if "flash" not in (attention := OmegaConf.select(config, key) or "flash"):
                raise ConfigError(
                    f"With {key}={attention}, Ulysses would give wrong results: verl shares a sequence between ranks "
                    f"only in flash attention. Remove that key, or set {size}=1."
                )


def _match_log_probs(config: DictConfig) -> None:
    """On 0.6 vLLM gives the log-probs from before temperature, top_p and top_k, and later those from after."""
    rollout, flag = config.actor_rollout_ref.rollout, f"{ROLLOUT}.engine_kwargs.vllm.logprobs_mode"
    corrects = any(OmegaConf.select(config, f"algorithm.{key}") for key in _CORRECTIONS)
    is_shaped = rollout.temperature != 1 or rollout.top_p < 1 or rollout.top_k > 0
    if not (is_shaped and (corrects or rollout.calculate_log_probs)) or OmegaConf.select(config, flag):
        return
    release = followed_release(config)
    wants_raw = release is not None and release not in read_ranges(traits.SEPARATE_REQUESTS.releases)
    if wants_raw and "logprobs_mode" in rollout:
        rollout.logprobs_mode = "raw_logprobs"
    elif not wants_raw and "logprobs_mode" not in rollout:
        if not older_than("vllm", 0, 10, 2):
            put(config, flag, "processed_logprobs")
        elif corrects:
            raise ConfigError(
                f"vLLM {version_of('vllm')} gives log-probs from before temperature, top_p and top_k, so rollout "
                "correction would compare two different policies. Install vLLM 0.10.2 or later, or leave those three "
                "at their defaults."
            )


def _finish_saves(config: DictConfig, verl_loop: bool) -> None:
    # 0.7.0 has the method too, but records a finished save only if a rank runs on Ray's head node.
    if verl_loop and traits.FINISHES_ASYNC_SAVES and traits.PUSHES_WEIGHTS and not choices.uses_engine(config):
        return
    for role in ("actor_rollout_ref.actor", "critic"):
        key = f"{role}.checkpoint.async_save"
        if OmegaConf.select(config, key) and OmegaConf.select(config, f"{role}.strategy") == "megatron":
            warnings.warn(
                f"verl {detect().version} would never finish this job's background saves, so {key} is turned off.",
                VerlCompatWarning,
                stacklevel=1,
            )
            put(config, key, False)


def _check_uvicorn() -> None:
    """SGLang gets its weights over HTTP."""
    if not traits.STARTS_ANY_UVICORN and at_least("uvicorn", 0, 41):
        raise ConfigError(
            f"With uvicorn {version_of('uvicorn')}, the SGLang servers of verl {detect().version} close their port "
            "as they start. Run `pip install 'uvicorn<0.41'`."
        )


def _turn_prefix_cache_off(config: DictConfig) -> None:
    """verl leaves a false flag off vLLM's command line, and vLLM's default for this one is true."""
    flags = f"{ROLLOUT}.engine_kwargs.vllm"
    asked = [OmegaConf.select(config, f"{section}.enable_prefix_caching") for section in (ROLLOUT, flags)]
    # The synchronous rollout of 0.6 has no command line.
    if False in asked and not traits.VLLM_GETS_FALSE_FLAGS and config.actor_rollout_ref.rollout.mode == "async":
        put(config, f"{flags}.no_enable_prefix_caching", True)


def _turn_chunked_prefill_off(config: DictConfig) -> None:
    """verl drops this false flag too. Without chunks, vLLM keeps memory for the longest sequence in one batch."""
    rollout = config.actor_rollout_ref.rollout
    if rollout.enable_chunked_prefill or rollout.mode != "async":
        return
    if (longest := _bound_sequences(config)) is None:
        step = f"Set {ROLLOUT}.max_model_len" if traits.PUSHES_WEIGHTS else "Move to verl 0.7.1 or later"
        warnings.warn(
            f"Chunked prefill stays on, which changes no result. Without it, vLLM would keep memory for a batch as "
            f"long as the model's whole context. {step} to turn it off.",
            VerlCompatWarning,
            stacklevel=1,
        )
        rollout.enable_chunked_prefill = True
        return
    rollout.max_num_batched_tokens = max(rollout.max_num_batched_tokens, longest)
    if not traits.VLLM_GETS_FALSE_FLAGS:
        put(config, f"{ROLLOUT}.engine_kwargs.vllm.no_enable_chunked_prefill", True)


def _bound_sequences(config: DictConfig) -> int | None:
    """The longest sequence that the servers will take. None if it may be far more than the job needs."""
    rollout = config.actor_rollout_ref.rollout
    needed = rollout.prompt_length + rollout.response_length
    # Up to 0.6.1 that is the server's length, and on 0.7.0 the model's is. From 0.7.1 verl obeys max_model_len.
    if not traits.SEPARATE_REQUESTS:
        return needed
    if traits.PUSHES_WEIGHTS and rollout.max_model_len:
        return rollout.max_model_len
    overridden = OmegaConf.select(config, f"actor_rollout_ref.model.override_config.{_CONTEXT}")
    if not (context := overridden or _model_sizes(config).get(_CONTEXT)):
        return None
    if context <= (room := max(needed, rollout.max_num_batched_tokens)):
        return context
    if not traits.PUSHES_WEIGHTS:
        return None
    rollout.max_model_len = room
    return room


def _share_longer_context(config: DictConfig) -> None:
    """From 0.7.0 verl sizes the server by the overridden model. vLLM reads the model's file, and refuses the size."""
    name, rollout = _CONTEXT, config.actor_rollout_ref.rollout
    longest = OmegaConf.select(config, f"actor_rollout_ref.model.override_config.{name}")
    # Ours would take the place of the overrides that verl makes for quantization.
    if (
        not longest
        or not traits.SEPARATE_REQUESTS
        or rollout.get("quantization")
        or rollout.get("quantization_config_file")
    ):
        return
    if longest > _model_sizes(config).get(name, 0):
        put(config, f"{ROLLOUT}.engine_kwargs.vllm.hf_overrides.{name}", longest)


def _model_sizes(config: DictConfig) -> dict[str, Any]:
    """Empty if the model is where only the workers can read it."""
    from transformers import PretrainedConfig

    try:
        sizes, _ = PretrainedConfig.get_config_dict(config.actor_rollout_ref.model.path)
    except OSError:
        return {}
    return sizes.get("text_config") or sizes


def _fit_largest_weight(config: DictConfig) -> None:
    """The embedding must fit in one bucket."""
    if not traits.PUSHES_WEIGHTS or traits.VLLM_GETS_LARGE_WEIGHTS:
        return
    shared, sizes = config.actor_rollout_ref, _model_sizes(config)
    in_bfloat16 = not choices.uses_fsdp(config) or (shared.actor.strategy == "fsdp2" and choices.uses_engine(config))
    megabytes = math.ceil(sizes.get("vocab_size", 0) * sizes.get("hidden_size", 0) * (2 if in_bfloat16 else 4) / 2**20)
    engine = shared.rollout.checkpoint_engine
    engine.update_weights_bucket_megabytes = max(engine.update_weights_bucket_megabytes, megabytes)
