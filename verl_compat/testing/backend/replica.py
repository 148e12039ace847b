"""The two classes through which verl reaches a server: one starts it, the other brings it weights."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Iterable
from typing import TYPE_CHECKING

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.single_controller.ray import RayClassWithInitArgs
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from verl_compat.installed import traits
from verl_compat.installed.choices import replica_size
from verl_compat.testing.backend.server import NAME_PREFIX, CpuServer

if TYPE_CHECKING:
    from omegaconf import DictConfig


Weight = tuple[str, torch.Tensor]
PUSHES_WEIGHTS = bool(traits.PUSHES_WEIGHTS)


class CpuReplica(RolloutReplica):
    def get_ray_class_with_init_args(self) -> RayClassWithInitArgs:
        if PUSHES_WEIGHTS:
            return super().get_ray_class_with_init_args()
        # As with vLLM up to 0.7.0, the worker of a standalone replica is the adapter itself.
        return RayClassWithInitArgs(
            cls=ray.remote(CpuAdapter), config=self.config, model_config=self.model_config, device_mesh=None
        )

    async def launch_servers(self) -> None:
        mode = self.rollout_mode.value
        # Up to 0.7.0 waking the workers is what brings the weights.
        waking_workers = self.workers if mode == "hybrid" and not PUSHES_WEIGHTS else []
        # Named after its first worker: hybrid and standalone replicas can share a rank.
        name = NAME_PREFIX + self.workers[0]._actor_id.hex()
        # On its workers' node, as verl's servers are: another node may not have the model.
        node = await self.workers[0].__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        actor = ray.remote(CpuServer).options(name=name, num_cpus=0, max_concurrency=10_000, scheduling_strategy=place)
        server = actor.remote(self.model_config.path, self.config, self.replica_rank, mode, waking_workers)
        await server.status.remote()
        self.servers = [server]
        self._server_handle = server
        self._server_address = name
        if getattr(self, "is_reward_model", False):
            self._server_address = await server.serve_classifier.remote()


class CpuAdapter(BaseRollout):
    def __init__(self, config: DictConfig, model_config: object, device_mesh: object, replica_rank: int = -1) -> None:
        self.config = config = omega_conf_to_dataclass(config)
        self.model_config = model_config
        self.device_mesh = device_mesh
        size = replica_size(config)
        rank = int(os.environ["RANK"])
        self.replica_rank = rank // size if replica_rank < 0 else replica_rank
        self.is_leader_rank = rank % size == 0
        self.server_name = NAME_PREFIX + ray.get_runtime_context().get_actor_id()

    async def resume(self, tags: list[str]) -> None:
        if self.config.free_cache_engine:
            await self._call("resume", tags)

    async def release(self) -> None:
        if self.config.free_cache_engine:
            await self._call("release")

    async def update_weights(
        self, weights: Iterable[Weight] | AsyncIterable[Weight], global_steps: int | None = None, **_: object
    ) -> None:
        # Every rank drains the stream, which runs collectives, and copies, since engines reuse their buffers.
        if isinstance(weights, AsyncIterable):
            copies = {name: tensor.detach().clone() async for name, tensor in weights}
        else:
            copies = {name: tensor.detach().clone() for name, tensor in weights}
        await self._call("load_weights", copies, global_steps)
        if PUSHES_WEIGHTS:
            await self._call("clear_kv_cache")

    async def _call(self, method: str, *args: object) -> None:
        if self.is_leader_rank:
            # On older Rays a method does not keep its handle alive.
            server = ray.get_actor(self.server_name)
            await getattr(server, method).remote(*args)
