"""The seams that verl's SeparateRayPPOTrainer leaves to a subclass, from 0.7.1."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer
from verl.single_controller.ray import RayClassWithInitArgs
from verl.trainer.ppo.utils import Role

from verl_compat.reward import reward_loop
from verl_compat.rollout import explicit_sync
from verl_compat.trainer.loops.engine_roles import EngineRoles


class WiredSeparateTrainer(EngineRoles, SeparateRayPPOTrainer):
    def _create_actor_rollout_classes(self) -> None:
        pool = self.resource_pool_manager.get_resource_pool(Role.ActorRollout)
        self.resource_pool_to_cls[pool][str(Role.ActorRollout)] = RayClassWithInitArgs(
            cls=self.role_worker_mapping[Role.ActorRollout], config=self.config.actor_rollout_ref, role="actor"
        )

    def _fit_generate(self, *args: Any, **kwargs: Any) -> Any:
        # verl would put the servers to sleep here and again in the sync, though the trainer needs none of their memory.
        with mock.patch.object(self.checkpoint_manager, "sleep_replicas", lambda: None):
            return super()._fit_generate(*args, **kwargs)

    def _init_async_rollout_manager(self) -> None:
        scorers = self.reward_loop_manager.reward_loop_workers if reward_loop.streams(self.config) else None
        # Nothing to clean up: what this starts ends with the trainer's actor.
        manager, servers = explicit_sync.start_agent_loops(self.config, None, None, scorers, ExitStack())
        self.async_rollout_mode = True
        self.async_rollout_manager, self.llm_server_manager = manager, servers
        if not hasattr(manager, "start_profile"):
            # `_fit_generate` still looks for it there.
            manager.start_profile = lambda **_: servers.start_profile()
