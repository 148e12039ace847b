"""Refuses rewards and reward models that the installed release cannot use as the config says."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from verl_compat.catalog.stable_names import STABLE_NAMES
from verl_compat.cluster import placement
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed import choices, lookup, traits
from verl_compat.installed.detection import detect
from verl_compat.reward import contract, legacy, reward_loop

if TYPE_CHECKING:
    from omegaconf import DictConfig


def check(config: DictConfig, *, has_pool: bool) -> int:
    """Refuse what cannot work. Returns the number of GPUs that the reward model takes for itself."""
    name, model = choices.reward_model_section(config)
    own_gpus = sum(placement.pool_shape(model, name)) if model.enable_resource_pool else 0
    if not model.enable:
        _check_manager(config)
        return 0
    if not own_gpus and not has_pool:
        raise ConfigError(
            "The reward model is to share the trainer's GPUs, and this rollout was given no resource pool. "
            f"Pass Workers with a pool, or set {name}.enable_resource_pool=true with its nnodes and n_gpus_per_node."
        )
    check_function_beside_model(config)
    require_router(config)
    return own_gpus


def check_function_beside_model(config: DictConfig, mode: str = "", given: Callable[..., object] | None = None) -> None:
    """With both, the function gives the score, and may ask the model. `given` is the `reward` of `run`."""
    name, model = choices.reward_model_section(config)
    if not model.enable or not (given or _names_function(config)):
        return
    if legacy.model_is_worker(config):
        raise ConfigError(
            f"On verl {detect().version} this reward model runs in a training worker, where a reward function cannot "
            "ask it. The model alone would score the training batches. Remove the model or the function "
            "(custom_reward_function), or move to verl 0.8.0 or later."
        )
    if given and not contract.takes(given, contract.MODEL_ARGUMENTS[0]):
        raise ConfigError(
            f"With a reward model, the reward function gives the score, and {contract.name_of(given)} cannot ask the "
            f"model. Let it take {' and '.join(contract.MODEL_ARGUMENTS)}, or set {name}.enable=false."
        )
    if mode == "colocated" and choices.uses_v1(config) and not model.enable_resource_pool:
        raise ConfigError(
            f"The v1 trainer of verl {detect().version} gives a reward function no ground truth if the reward model "
            f"shares the trainer's GPUs. Set {name}.enable_resource_pool=true, or trainer.use_v1=false."
        )


def has_source(config: DictConfig) -> bool:
    """Whether the config names a function or a model to score with."""
    return _names_function(config) or choices.needs_reward_model(config)


def why_scores_come_late(config: DictConfig) -> str | None:
    """What to change, if a batch is scored only after all of it is sampled."""
    name, model = choices.reward_model_section(config)
    if model.enable and not reward_loop.streams(config):
        return f"Give the reward model GPUs of its own ({name}.enable_resource_pool), on verl 0.8.0 or later."
    return None if model.get("use_reward_loop", True) else f"Set {name}.use_reward_loop=true."


def _names_function(config: DictConfig) -> bool:
    from omegaconf import OmegaConf

    return bool(OmegaConf.select(config, f"{choices.reward_function_key(config)}.path"))


def require_router(config: DictConfig) -> None:
    if choices.needs_reward_model(config) and not legacy.model_is_worker(config) and not traits.REWARD_ROUTER:
        on_workers = "set reward_model.use_reward_loop=false, " if not choices.has_reward_section(config) else ""
        raise UnavailableError(
            f"A reward model needs verl.experimental.reward_loop.router, which the verl {detect().version} wheel "
            f"leaves out. To use one, {on_workers}install verl from its git tag, or move to 0.8.0 or later."
        )


def _check_manager(config: DictConfig) -> None:
    """From 0.6.1 agent loops look reward managers up in a second registry, and would fail at the first batch."""
    if choices.has_reward_section(config):
        name, source = config.reward.reward_manager.name, config.reward.reward_manager.source
    else:
        name, source = config.reward_model.reward_manager, config.reward_model.get("reward_loop_source", "register")
        if not config.reward_model.get("use_reward_loop", True):
            return
    registry = lookup.first_present(STABLE_NAMES["get_reward_manager_cls"])
    if registry is None or source != "register":
        return
    from verl.workers.reward_manager.registry import REWARD_MANAGER_REGISTRY

    try:
        lookup.load(registry)(name)
    except ValueError:
        # A name in neither may yet be registered in the workers.
        if name in REWARD_MANAGER_REGISTRY:
            raise ConfigError(
                f"The agent loops of verl {detect().version} cannot use the reward manager {name}, which scores whole "
                f"batches. Port it to RewardManagerBase.run_single and register it in {registry.partition(':')[0]}."
            ) from None
