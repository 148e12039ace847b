"""LoRA's two sets of keys, and when the rollout needs the adapter merged into the weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from verl_compat.errors import ConfigError
from verl_compat.native import choices, traits

if TYPE_CHECKING:
    from omegaconf import DictConfig

# Megatron's fused layers, as Hugging Face's models name their parts.
_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
# Keys under `lora` that FSDP has nothing for, with the values at which they change nothing.
_MEGATRON_ONLY = {"type": "lora", "dropout": 0, "adapter_path": None, "exclude_modules": []}
_DEFAULT_ALPHA = {"lora_alpha": 16, "alpha": 32}


def mend_keys(config: DictConfig) -> None:
    """FSDP reads `lora_rank` and Megatron reads `lora.rank`. Each trains all the weights if given the other's."""
    roles = {"actor_rollout_ref": config.actor_rollout_ref.actor.strategy}
    if choices.needs_critic(config):
        roles["critic"] = config.critic.strategy
    for role, strategy in roles.items():
        model = config[role].model
        flat_rank, nested_rank = model.get("lora_rank", 0), model.get("lora", {}).get("rank", 0)
        if strategy in choices.FSDP and nested_rank > 0 and flat_rank != nested_rank:
            to_fsdp_keys(model, f"{role}.model")
        elif strategy == "megatron" and flat_rank > 0 and not nested_rank:
            raise ConfigError(
                f"Megatron does not read {role}.model.lora_rank, and would train all the weights. "
                f"Train with strategy=fsdp2, or from verl 0.7.0 set {role}.model.lora.rank (it needs Megatron-Bridge)."
            )


def to_fsdp_keys(model: DictConfig, name: str) -> None:
    nested = model.lora
    if model.lora_rank:
        raise ConfigError(f"{name}.lora.rank is {nested.rank} and {name}.lora_rank is {model.lora_rank}. Set only one.")
    for key, harmless in _MEGATRON_ONLY.items():
        if nested.get(key, harmless) != harmless:
            raise ConfigError(
                f"Only Megatron reads {name}.lora.{key}. Unset it. FSDP's keys are lora_rank, lora_alpha, "
                f"target_modules, exclude_modules and lora_adapter_path, under {name}."
            )
    model.lora_rank = nested.rank
    if model.lora_alpha == _DEFAULT_ALPHA["lora_alpha"]:
        model.lora_alpha = nested.get("alpha", _DEFAULT_ALPHA["alpha"])
    if set(layers := nested.get("target_modules", _LAYERS)) != set(_LAYERS):
        model.target_modules = [part for layer in layers for part in _LAYERS.get(layer, [layer])]


def needs_our_merge(config: DictConfig, *, own_gpus: bool) -> bool:
    """Whether the rollout would sample from the base model, or fail, with what verl's FSDP workers send."""
    shared = config.actor_rollout_ref
    if not (choices.uses_lora(config) and choices.uses_fsdp(config) and shared.rollout.mode == "async"):
        return False
    if own_gpus or shared.model.get("lora", {}).get("merge"):
        return not traits.SENDS_MERGED_LORA
    serves = {"vllm": traits.VLLM_SERVES_ADAPTERS, "sglang": traits.SGLANG_SERVES_ADAPTERS}
    return not serves.get(shared.rollout.name, True)


def needs_base_from_disk(config: DictConfig) -> bool:
    """With dummy weights, a legacy worker's first sync has only the base model: no resumed or given adapter."""
    legacy = choices.uses_lora(config) and choices.uses_fsdp(config) and not choices.uses_engine(config)
    return legacy and not needs_our_merge(config, own_gpus=False)


def hide_from_servers(config: DictConfig) -> None:
    """For a copy that starts servers which get merged weights. Up to 0.7.0 they know nothing of `lora.merge`."""
    model = config.actor_rollout_ref.model
    if "lora_rank" in model:
        model.lora_rank = 0
