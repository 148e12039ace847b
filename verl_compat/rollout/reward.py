"""Arranges that every generated batch comes with `rm_scores`, from a function or from a reward model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from verl_compat import probes
from verl_compat.detection import detect
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.rollout.parts import own_replicas
from verl_compat.workers import batches, legacy, placement

if TYPE_CHECKING:
    from omegaconf import DictConfig


@dataclass(frozen=True)
class Reward:
    # verl's reward workers, if they are to score each reply as it ends.
    streaming_workers: list[Any] | None = None
    # For scoring a batch after generation.
    score: Callable[[Any], Any] | None = None
    # Whether `score` needs the memory that the rollout holds while it is awake.
    shares_gpus: bool = False


def check(config: DictConfig, *, has_pool: bool) -> int:
    """Refuse what cannot work. Returns the number of GPUs that the reward model takes for itself."""
    name, model = _model_section(config)
    own_gpus = sum(placement.pool_shape(model, name)) if model.enable_resource_pool else 0
    if not model.enable:
        return 0
    if not own_gpus and not has_pool:
        raise ConfigError(
            "The reward model is to share the trainer's GPUs, and this rollout was given no resource pool. "
            f"Pass Workers with a pool, or set {name}.enable_resource_pool=true with its nnodes and n_gpus_per_node."
        )
    if _is_worker(config):
        if config.custom_reward_function.path:
            raise ConfigError(
                f"With a reward model, verl {detect().version} never calls custom_reward_function. "
                "Unset one of the two, or move to verl 0.8.0 or later, where the function can ask the model."
            )
    elif not probes.exists("verl.experimental.reward_loop.router.naive_router"):
        on_workers = "set reward_model.use_reward_loop=false, " if name == "reward_model" else ""
        raise UnavailableError(
            f"A reward model needs verl.experimental.reward_loop.router, which the verl {detect().version} wheel "
            f"leaves out. To use one, {on_workers}install verl from its git tag, or move to 0.8.0 or later."
        )
    return own_gpus


def start(config: DictConfig, trainer_pool: Any, cleanup: ExitStack) -> Reward:
    name, model = _model_section(config)
    shares_gpus = model.enable and not model.enable_resource_pool
    pool = None
    if shares_gpus:
        pool = trainer_pool
        model.nnodes, model.n_gpus_per_node = len(pool.store), pool.store[0]
    elif model.enable:
        pool = placement.create_pool("reward_pool", placement.pool_shape(model, name), cleanup)

    if model.enable and _is_worker(config):
        return Reward(score=_start_worker(config, pool, cleanup), shares_gpus=shares_gpus)
    if name == "reward_model" and not model.enable:
        # Up to 0.7.0 the agent loop workers start their own scorers.
        return Reward()

    from verl.experimental.reward_loop import RewardLoopManager

    manager = RewardLoopManager(config=config, rm_resource_pool=pool)
    scorers = manager.reward_loop_workers
    if model.enable:
        own_replicas(manager.reward_model_manager.rollout_replicas, cleanup)
    cleanup.callback(placement.kill, scorers)
    if not model.enable:
        return Reward(streaming_workers=scorers)
    # A model's bare score cannot be streamed: verl's agent loop wants extra fields that only a function gives.
    if shares_gpus or name == "reward_model" or not config.reward.custom_reward_function.path:
        return Reward(score=_evenly(manager.compute_rm_score, len(scorers)), shares_gpus=shares_gpus)
    # verl puts the model to sleep when it has built it, and nothing wakes one that streams.
    if model.rollout.free_cache_engine:
        manager.reward_model_manager.wake_up()
    return Reward(streaming_workers=scorers)


def _model_section(config: DictConfig) -> tuple[str, DictConfig]:
    if "reward" in config:
        return "reward.reward_model", config.reward.reward_model
    return "reward_model", config.reward_model


def _is_worker(config: DictConfig) -> bool:
    """Whether the model runs in a training worker, and not behind an inference server."""
    return "reward" not in config and not config.reward_model.get("use_reward_loop", False)


def _start_worker(config: DictConfig, pool: Any, cleanup: ExitStack) -> Callable[[Any], Any]:
    from verl.single_controller.ray import RayClassWithInitArgs

    worker = legacy.worker_class("RewardModelWorker", config.reward_model.strategy)
    roles = {"rm": RayClassWithInitArgs(worker, config=config.reward_model)}
    group = placement.start_group(config, pool, roles, cleanup)["rm"]
    group.init_model()
    return _evenly(group.compute_rm_score, group.world_size)


def _evenly(score: Callable[[Any], Any], scorers: int) -> Callable[[Any], Any]:
    return lambda batch: score(batches.padded(batch, scorers))[: len(batch)]
