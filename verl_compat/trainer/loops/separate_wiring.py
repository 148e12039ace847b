"""The seams that verl's SeparateRayPPOTrainer leaves to a subclass, from 0.7.1."""

from typing import Any
from unittest import mock

from verl.experimental.agent_loop import AgentLoopManager
from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer
from verl.single_controller.ray import RayClassWithInitArgs
from verl.trainer.ppo.utils import Role

from verl_compat import probes
from verl_compat.rollout.parts import configured_class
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
        agent = self.config.actor_rollout_ref.rollout.agent
        manager = configured_class(agent, "agent_loop_manager_class", AgentLoopManager)
        scores_in_loop = not self.use_rm or self.config.reward.reward_model.enable_resource_pool
        arguments: dict[str, Any] = {
            "reward_loop_worker_handles": self.reward_loop_manager.reward_loop_workers if scores_in_loop else None
        }
        if probes.exists("verl.workers.rollout.llm_server:LLMServerManager"):
            from verl.workers.rollout.llm_server import LLMServerManager

            self.llm_server_manager = servers = LLMServerManager.create(config=self.config)
            arguments["llm_client"] = servers.get_client()
        self.async_rollout_mode = True
        self.async_rollout_manager = manager.create(config=self.config, **arguments)
        if not hasattr(self.async_rollout_manager, "start_profile"):
            # `_fit_generate` still looks for it there.
            self.async_rollout_manager.start_profile = lambda **_: servers.start_profile()
