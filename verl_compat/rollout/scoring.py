"""Arranges that every generated batch comes with `rm_scores`, from a function or from a reward model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from verl_compat.cluster import placement, pools
from verl_compat.cluster.placement import own_replicas
from verl_compat.installed import choices
from verl_compat.reward import legacy, reward_loop
from verl_compat.workers import batches, groups, legacy as workers_legacy

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle
    from verl.single_controller.ray import RayResourcePool, RayWorkerGroup

    from verl_compat.installed.protocols import Batch


@dataclass(frozen=True)
class Reward:
    # verl's reward workers, if they are to score each response as it ends.
    streaming_workers: list[ActorHandle] | None = None
    # For scoring a batch after generation.
    score: Callable[[Batch], Batch] | None = None
    # Whether `score` needs the memory that the rollout holds while it is awake.
    shares_gpus: bool = False


def start(config: DictConfig, trainer_pool: RayResourcePool, cleanup: ExitStack) -> Reward:
    name, model = choices.reward_model_section(config)
    shares_gpus = model.enable and not model.enable_resource_pool
    pool = None
    if shares_gpus:
        pool = trainer_pool
        # Only the running pool knows its shape.
        model.nnodes, model.n_gpus_per_node = len(pool.store), pool.store[0]
    elif model.enable:
        pool = pools.create_pool("reward_pool", placement.pool_shape(model, name), cleanup)

    if model.enable and legacy.model_is_worker(config):
        return Reward(score=_start_worker(config, pool, cleanup), shares_gpus=shares_gpus)
    if not choices.has_reward_section(config) and not model.enable:
        # Up to 0.7.0 the agent loop workers start their own scorers, unless 0.7.0 is told not to.
        return Reward() if model.get("use_reward_loop", True) else Reward(score=legacy.in_this_process(config))

    from verl.experimental.reward_loop import RewardLoopManager

    manager = RewardLoopManager(config=config, rm_resource_pool=pool)
    scorers = manager.reward_loop_workers
    if model.enable:
        own_replicas(manager.reward_model_manager.rollout_replicas, cleanup)
    cleanup.callback(placement.kill, scorers)
    reward_loop.fix(manager, config)
    if reward_loop.streams(config):
        return Reward(streaming_workers=scorers)
    return Reward(score=partial(batches.evenly, manager.compute_rm_score, len(scorers)), shares_gpus=shares_gpus)


def _start_worker(config: DictConfig, pool: RayResourcePool, cleanup: ExitStack) -> Callable[[Batch], Batch]:
    from verl.single_controller.ray import RayClassWithInitArgs

    worker = workers_legacy.worker_class("RewardModelWorker", config.reward_model.strategy)
    roles = {"rm": RayClassWithInitArgs(worker, config=config.reward_model)}
    group: RayWorkerGroup = groups.start_group(config, pool, roles, cleanup)["rm"]
    group.init_model()
    return partial(batches.evenly, group.compute_rm_score, group.world_size)
