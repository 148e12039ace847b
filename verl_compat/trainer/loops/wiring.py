"""What verl's separate and fully async trainers, from 0.7.1, leave to a subclass or cannot start by themselves."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer
from verl.single_controller.ray import RayClassWithInitArgs
from verl.trainer.ppo.utils import Role
from verl.utils.config import omega_conf_to_dataclass

from verl_compat.installed import traits
from verl_compat.installed.patching import patch
from verl_compat.reward import reward_loop
from verl_compat.rollout.servers import start_managers
from verl_compat.workers import engine

if TYPE_CHECKING:
    from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer as Native
    from verl.single_controller.ray import RayResourcePool

    from verl_compat.installed.protocols import Batch, Original
else:
    Native = object


class EngineRoles(Native):
    """The critic and the reward model. verl's methods use keys and calls that its engine workers do not have."""

    resource_pool_to_cls: dict[RayResourcePool, dict[str, RayClassWithInitArgs]]

    def _create_critic_class(self) -> None:
        if not self.use_critic:
            return
        self.orig_critic_cfg = omega_conf_to_dataclass(self.config.critic)
        pool = self.resource_pool_manager.get_resource_pool(Role.Critic)
        self.resource_pool_to_cls[pool][str(Role.Critic)] = RayClassWithInitArgs(
            cls=self.role_worker_mapping[Role.Critic], config=engine.value_worker(self.orig_critic_cfg)
        )

    def _create_reward_model_class(self) -> None:
        """The reward loop starts the reward model, as a server."""

    def _init_worker_groups(self) -> None:
        self.resource_pool_to_cls = {pool: roles for pool, roles in self.resource_pool_to_cls.items() if roles}
        super()._init_worker_groups()

    def _init_models(self) -> None:
        if self.use_critic:
            self.critic_wg = self.all_wg[str(Role.Critic)]
            engine.build_critic(self.critic_wg, self.orig_critic_cfg)
        if self.use_reference_policy and not self.ref_in_actor:
            self.ref_policy_wg = self.all_wg[str(Role.RefPolicy)]
            self.ref_policy_wg.init_model()
        actor = self.all_wg.get(str(Role.Actor)) or self.all_wg[str(Role.ActorRollout)]
        actor.init_model()
        self.actor_wg = self.actor_rollout_wg = actor
        if self.ref_in_actor:
            self.ref_policy_wg = actor


class WiredSeparateTrainer(EngineRoles, SeparateRayPPOTrainer):
    def _create_actor_rollout_classes(self) -> None:
        pool = self.resource_pool_manager.get_resource_pool(Role.ActorRollout)
        self.resource_pool_to_cls[pool][str(Role.ActorRollout)] = RayClassWithInitArgs(
            cls=self.role_worker_mapping[Role.ActorRollout], config=self.config.actor_rollout_ref, role="actor"
        )

    def _fit_generate(self, *args: object, **kwargs: object) -> Batch:
        with _stay_awake.on(self.checkpoint_manager):
            return super()._fit_generate(*args, **kwargs)

    def _init_async_rollout_manager(self) -> None:
        scorers = self.reward_loop_manager.reward_loop_workers if reward_loop.streams(self.config) else None
        # Nothing to clean up: what this starts ends with the trainer's actor.
        manager, servers = start_managers(self.config, None, None, scorers, ExitStack())
        self.async_rollout_mode = True
        self.async_rollout_manager, self.llm_server_manager = manager, servers
        if not hasattr(manager, "start_profile"):
            manager.start_profile = _profile_servers.around(servers.start_profile)


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopManager.start_profile")
def _profile_servers(start_profile: Original, **_: object) -> object:
    """The separate trainer calls this method, which from verl 0.8.0 is on the servers' manager."""
    return start_profile()


@patch("verl.checkpoint_engine.base:CheckpointEngineManager.sleep_replicas", when=traits.PUSHES_WEIGHTS)
def _stay_awake(_sleep: Original) -> None:
    """verl would put servers with GPUs of their own to sleep after sampling, and again in the sync."""
