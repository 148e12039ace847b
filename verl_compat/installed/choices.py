"""What a config chooses on the installed verl."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

from verl_compat.catalog import maths
from verl_compat.errors import ConfigError
from verl_compat.installed import traits
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


Mode = Literal["colocated", "separate", "fully_async"]

WORKER_CHOICE = "trainer.use_legacy_worker_impl"
FSDP = ("fsdp", "fsdp2")
PARALLEL_SIZES = ("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size")


def uses_engine(config: DictConfig) -> bool:
    """Whether verl would choose its engine workers: opt-in on 0.7, the only kind from 0.8.0."""
    if not traits.LEGACY_WORKERS:
        return True
    return bool(traits.ENGINE_WORKERS) and config.trainer.get("use_legacy_worker_impl") == "disable"


def uses_v1(config: DictConfig) -> bool:
    return bool(config.trainer.get("use_v1", traits.V1_TRAINER))


def uses_fsdp(config: DictConfig) -> bool:
    return config.actor_rollout_ref.actor.strategy in FSDP


def needs_critic(config: DictConfig) -> bool:
    return config.algorithm.adv_estimator == "gae" if config.critic.enable is None else bool(config.critic.enable)


def needs_reference_policy(config: DictConfig) -> bool:
    return bool(config.algorithm.get("use_kl_in_reward") or config.actor_rollout_ref.actor.get("use_kl_loss"))


def bypasses(config: DictConfig) -> bool:
    """Whether the rollout's log-probs stand for the old policy's."""
    return bool((config.algorithm.get("rollout_correction") or {}).get("bypass_mode"))


def has_reward_section(config: DictConfig) -> bool:
    """From 0.7.1 the reward's keys are under `reward`, and the old ones are only null stubs."""
    return "reward_model" in (config.get("reward") or ())


def reward_model_section(config: DictConfig) -> tuple[str, DictConfig]:
    """The key and the settings of the reward model."""
    from omegaconf import OmegaConf

    key = "reward.reward_model" if has_reward_section(config) else "reward_model"
    return key, OmegaConf.select(config, key, default=OmegaConf.create())


def reward_function_key(config: DictConfig) -> str:
    return "reward.custom_reward_function" if has_reward_section(config) else "custom_reward_function"


def reward_manager_name(config: DictConfig) -> str:
    return config.reward.reward_manager.name if has_reward_section(config) else config.reward_model.reward_manager


def needs_reward_model(config: DictConfig) -> bool:
    return bool(reward_model_section(config)[1].get("enable"))


def uses_lora(config: DictConfig) -> bool:
    model = config.actor_rollout_ref.model
    ranks = (model.get("lora_rank", 0), model.get("lora", {}).get("rank", 0))
    return max(ranks) > 0 or model.get("lora_adapter_path") is not None


def ref_is_base_model(config: DictConfig) -> bool:
    """Whether the reference policy is the actor without its LoRA adapter, and not a second model."""
    return uses_lora(config) and (bool(traits.DISABLES_ADAPTERS) or (uses_fsdp(config) and not uses_engine(config)))


def uses_servers(config: DictConfig) -> bool:
    """Only 0.6 has another way to sample."""
    return config.actor_rollout_ref.rollout.mode == "async"


def rollout_name(config: DictConfig) -> str | None:
    from omegaconf import OmegaConf

    return OmegaConf.select(config, "actor_rollout_ref.rollout.name")


def replica_size(rollout: DictConfig) -> int:
    """The GPUs of one inference server."""
    return math.prod(getattr(rollout, key) for key in PARALLEL_SIZES)


def configured_class(section: DictConfig, key: str, default: type) -> Any:
    """The class that the config names under `key`, as verl's trainer would choose it."""
    if not (name := section.get(key)):
        return default
    from verl.utils.import_utils import load_class_from_fqn

    return load_class_from_fqn(name, default.__name__)


def tokenizer_and_processor(config: DictConfig) -> tuple[PreTrainedTokenizerBase, ProcessorMixin | None]:
    """As the installed release's own entry point loads them."""
    from verl.utils import hf_processor, hf_tokenizer
    from verl.utils.config import omega_conf_to_dataclass
    from verl.utils.fs import copy_to_local

    model = config.actor_rollout_ref.model
    if traits.MODEL_CONFIG_LOADS_TOKENIZER:
        loaded = omega_conf_to_dataclass(model)
        return loaded.tokenizer, loaded.processor
    path = copy_to_local(model.path, use_shm=model.get("use_shm", False))
    trust = config.data.get("trust_remote_code", False)
    return hf_tokenizer(path, trust_remote_code=trust), hf_processor(path, trust_remote_code=trust, use_fast=True)


def put(config: DictConfig, key: str, value: object) -> None:
    from omegaconf import OmegaConf

    OmegaConf.update(config, key, value, force_add=True)


def followed_release(config: DictConfig) -> str | None:
    """The release whose numbers a settled job keeps. None for the stable maths."""
    from omegaconf import OmegaConf

    like = maths.parse_like(OmegaConf.select(config, maths.KEY) or maths.STABLE)
    return {maths.STABLE: None, maths.INSTALLED: detect().release}.get(like, like)


def must_switch_workers(config: DictConfig) -> bool:
    """Whether the job has the default workers of 0.7.1, which have no checkpoint engine."""
    from omegaconf import OmegaConf

    if not (traits.PUSHES_WEIGHTS and traits.LEGACY_WORKERS):
        return False
    choice = OmegaConf.select(config, WORKER_CHOICE, default="auto")
    if choice not in ("auto", "disable"):
        raise ConfigError(
            f"{WORKER_CHOICE} is {choice!r}, but on verl {detect().version} only engine workers can reach a "
            f"rollout on other GPUs. Set it to 'disable'."
        )
    return choice == "auto"
