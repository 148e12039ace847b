"""The critic and reward model of verl's separate and fully async trainers, which cannot start either."""

from typing import TYPE_CHECKING, Any

from verl.single_controller.ray import RayClassWithInitArgs
from verl.trainer.ppo.utils import Role
from verl.utils.config import omega_conf_to_dataclass

from verl_compat.workers import engine

if TYPE_CHECKING:
    from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer as Native
else:
    Native = object


class EngineRoles(Native):
    """verl's versions read config keys and call worker methods that its engine workers do not have."""

    resource_pool_to_cls: dict[Any, dict[str, Any]]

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
