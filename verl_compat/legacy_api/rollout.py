"""The managers of agent loops and of weight syncs, as they were while the first one owned the servers."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from verl.utils.ray_utils import auto_await

from verl_compat.errors import UnavailableError
from verl_compat.installed import source
from verl_compat.legacy_api import older_config, servers
from verl_compat.legacy_api.roles import RoleGroup
from verl_compat.legacy_api.translated import RewardLoopManager

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle
    from verl import DataProto


class AgentLoopManager:
    """Its `verl_compat.Rollout` is `rollout`."""

    def __init__(
        self,
        config: DictConfig,
        worker_group: object = None,
        rollout_resource_pool: object = None,
        reward_loop_worker_handles: list[ActorHandle] | None = None,
        *,
        rm_wg: object = None,
        rm_resource_pool: object = None,
    ) -> None:
        if type(self) is not AgentLoopManager:
            raise UnavailableError(
                source.or_keep(
                    f"{type(self).__module__}.{type(self).__name__} extends AgentLoopManager, whose internals have "
                    "changed. Write an agent loop with verl_compat.register_agent_loop."
                )
            )
        if not isinstance(worker_group, RoleGroup):
            raise UnavailableError(
                "AgentLoopManager works only over the group of an ActorRolloutRefWorker. "
                "For servers of their own, use verl_compat.Rollout.create(config)."
            )
        self.config, self.worker_group = config, worker_group
        self._syncs_itself = source.current().scores_in_trainer
        if self._syncs_itself and older_config.loops_score(config):
            reward_loop_worker_handles = RewardLoopManager(config).reward_loop_workers
        self.rollout = servers.start(
            older_config.translated(config), worker_group.team.workers, reward_loop_worker_handles
        )
        self.rollout_replicas = servers.Replicas(self.rollout)
        self.server_handles = servers.ServerHandles(self.rollout)
        self.global_load_balancer = self.rollout.client._load_balancer
        self.server_addresses = self.rollout.addresses
        self.agent_loop_workers = self.rollout.native.agent_loop_workers
        if self._syncs_itself:
            self.generate_sequences = self._generate_with_new_weights

    @classmethod
    @auto_await
    async def create(cls, *args: Any, **options: Any) -> AgentLoopManager:
        return await asyncio.to_thread(cls, *args, **options)

    @auto_await
    async def generate_sequences(self, prompts: DataProto) -> DataProto:
        return await self.rollout.agenerate_sequences(prompts)

    def _generate_with_new_weights(self, prompts: DataProto) -> DataProto:
        self.rollout.sync_weights(prompts.meta_info.get("global_steps"))
        output = self.rollout.generate_sequences(prompts)
        self.rollout.sleep()
        return output

    def wake_up(self) -> None:
        self.rollout.sync_weights()

    def sleep(self) -> None:
        self.rollout.sleep()

    @auto_await
    async def clear_kv_cache(self) -> None:
        await asyncio.gather(*(replica.clear_kv_cache() for replica in self.rollout_replicas))

    @auto_await
    async def start_profile(self, **options: object) -> None:
        await asyncio.gather(*(replica.start_profile(**options) for replica in self.rollout_replicas))

    @auto_await
    async def stop_profile(self) -> None:
        await asyncio.gather(*(replica.stop_profile() for replica in self.rollout_replicas))


class CheckpointEngineManager:
    def __init__(self, config: DictConfig, trainer: object, replicas: object) -> None:
        if not isinstance(replicas, servers.Replicas):
            raise UnavailableError(
                "CheckpointEngineManager works only with the rollout_replicas of an AgentLoopManager, as they "
                "are. For servers on other GPUs, use verl_compat.run(mode='separate')."
            )
        self.config, self.trainer, self.replicas = config, trainer, replicas
        self.backend = config.backend

    @auto_await
    async def update_weights(self, global_steps: int | None = None) -> None:
        await asyncio.to_thread(self.replicas.rollout.sync_weights, global_steps)

    @auto_await
    async def sleep_replicas(self) -> None:
        await asyncio.to_thread(self.replicas.rollout.sleep)

    @auto_await
    async def wake_up_replicas(self) -> None:
        await asyncio.to_thread(self.replicas.rollout.wake)
