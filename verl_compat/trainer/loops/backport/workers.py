"""Training workers that send their weights to a checkpoint engine instead of a rollout."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import ray
from omegaconf import DictConfig
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayWorkerGroup
from verl.trainer.ppo.utils import Role
from verl.workers.rollout import base as rollout_base

from verl_compat.errors import ConfigError
from verl_compat.installed import choices
from verl_compat.installed.detection import detect
from verl_compat.trainer.loops.task_runner import TaskRunner

if TYPE_CHECKING:
    from ray.actor import ActorClass
    from torch import Tensor
    from verl.workers.fsdp_workers import AsyncActorRolloutRefWorker as Native
else:
    Native = object

_SENDER = "verl_compat_sender"


def create_role_worker_mapping(config: DictConfig) -> tuple[dict[Role, ActorClass], type]:
    """The actor class of each training role, and the worker group class, as verl 0.7.1 gives them."""
    config = deepcopy(config)
    config.actor_rollout_ref.rollout.mode = "async"
    stock = TaskRunner()
    hybrid, _ = stock.add_actor_rollout_worker(config)
    stock.add_critic_worker(config)
    workers = {
        Role.Actor: detached(ray.remote(hybrid)),
        Role.Critic: stock.role_worker_mapping[Role.Critic],
    }
    if choices.needs_reference_policy(config):
        workers[Role.RefPolicy] = ray.remote(hybrid)
    return workers, RayWorkerGroup


def detached(actor_class: ActorClass) -> ActorClass:
    """The worker with a checkpoint engine, which all of verl's have from 0.7.1."""
    worker = actor_class.__ray_actor_class__
    if issubclass(worker, Detached):
        return actor_class
    return ray.remote(type("DetachActorWorker", (Detached, worker), {}))


class Detached(Native):
    """verl gathers and renames weights only while it wakes a rollout, so the actor gets one that sends."""

    def __init__(self, config: DictConfig, role: str, **options: object) -> None:
        if "rollout" in role:
            raise ConfigError(
                f"On verl {detect().version} SeparateRayPPOTrainer needs a rollout on its own GPUs. "
                "Create the worker with role='actor', or use RayPPOTrainer."
            )
        if role == "actor":
            rollout_base._ROLLOUT_REGISTRY[_SENDER, "async"] = f"{__name__}.Sender"
            role, config = "actor_rollout", deepcopy(config)
            config.rollout.merge_with(
                {
                    "name": _SENDER,
                    "mode": "async",
                    "free_cache_engine": False,
                    "tensor_model_parallel_size": 1,
                    "data_parallel_size": 1,
                    "pipeline_model_parallel_size": 1,
                    "expert_parallel_size": 1,
                }
            )
        super().__init__(config, role, **options)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def create_checkpoint_engine(self, engine_class: type, options: dict[str, object]) -> None:
        self.rollout.engine = engine_class(is_master=self.rank == 0, **options)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method: str, **arguments: object) -> object:
        return getattr(self.rollout.engine, method)(**arguments)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps: int | None = None) -> object:
        self.rollout.global_steps = global_steps
        await self.wake_up()
        await self.sleep()
        return self.rollout.metrics


class Sender(rollout_base.BaseRollout):
    engine: Any
    global_steps: int | None = None
    metrics: object = None

    async def resume(self, tags: list[str]) -> None:
        """There is no cache to bring back."""

    async def release(self) -> None:
        """There is no cache to free."""

    async def update_weights(
        self, weights: Iterable[tuple[str, Tensor]], peft_config: object = None, **_: object
    ) -> None:
        if peft_config is not None:
            raise ConfigError("A checkpoint engine cannot send a LoRA adapter. Train LoRA in colocated mode.")
        self.metrics = await self.engine.send_weights(weights, global_steps=self.global_steps)
