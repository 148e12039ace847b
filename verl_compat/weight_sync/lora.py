"""LoRA's two sets of keys, and when the rollout needs the adapter merged into the weights."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from verl_compat.config.features import to_fsdp_keys
from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.source import KEPT

if TYPE_CHECKING:
    from omegaconf import DictConfig


def fix_keys(config: DictConfig) -> None:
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


def needs_our_merge(config: DictConfig, *, own_gpus: bool) -> bool:
    """Whether the rollout would sample from the base model, or fail, with what verl's FSDP workers send."""
    shared = config.actor_rollout_ref
    if not (choices.uses_lora(config) and choices.uses_fsdp(config) and shared.rollout.mode == "async"):
        return False
    if own_gpus or shared.model.get("lora", {}).get("merge"):
        return not traits.SENDS_MERGED_LORA
    serves = {"vllm": traits.VLLM_SERVES_ADAPTERS or KEPT in os.environ, "sglang": traits.SGLANG_SERVES_ADAPTERS}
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
