"""What a config chooses on the installed verl."""

from __future__ import annotations

from typing import TYPE_CHECKING

from verl_compat.native import traits

if TYPE_CHECKING:
    from omegaconf import DictConfig

FSDP = ("fsdp", "fsdp2")


def uses_engine(config: DictConfig) -> bool:
    """Whether verl would choose its engine workers: opt-in on 0.7, the only kind from 0.8.0."""
    if not traits.LEGACY_WORKERS:
        return True
    return bool(traits.ENGINE_WORKERS) and config.trainer.get("use_legacy_worker_impl") == "disable"


def uses_fsdp(config: DictConfig) -> bool:
    return config.actor_rollout_ref.actor.strategy in FSDP


def needs_critic(config: DictConfig) -> bool:
    return config.algorithm.adv_estimator == "gae" if config.critic.enable is None else bool(config.critic.enable)


def uses_lora(config: DictConfig) -> bool:
    model = config.actor_rollout_ref.model
    ranks = (model.get("lora_rank", 0), model.get("lora", {}).get("rank", 0))
    return max(ranks) > 0 or model.get("lora_adapter_path") is not None


def ref_is_base_model(config: DictConfig) -> bool:
    """Whether the reference policy is the actor without its LoRA adapter, and not a second model."""
    return uses_lora(config) and (bool(traits.DISABLES_ADAPTERS) or (uses_fsdp(config) and not uses_engine(config)))


def rollout_name(config: DictConfig) -> str | None:
    from omegaconf import OmegaConf

    return OmegaConf.select(config, "actor_rollout_ref.rollout.name")
