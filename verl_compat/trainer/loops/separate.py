"""SeparateRayPPOTrainer, verl's or ours, with the rollout on GPUs of its own."""

from typing import TYPE_CHECKING

from omegaconf import DictConfig
from verl.trainer.ppo.utils import Role

import verl_compat
from verl_compat.trainer import engines
from verl_compat.trainer.loops import parts
from verl_compat.trainer.loops.lockstep import Lockstep
from verl_compat.trainer.session import Session

if TYPE_CHECKING or engines.verl_has_engines():
    from verl_compat.trainer.loops.separate_wiring import WiredSeparateTrainer as Wired
else:
    from verl_compat.trainer.backport.ray_trainer import SeparateRayPPOTrainer as Wired


class SeparateHooks(Lockstep):
    rollout_on_own_gpus = True

    def _init_async_rollout_manager(self) -> None:
        with self.session.awaiting_rollout(on_own_gpus=True):
            super()._init_async_rollout_manager()


class SeparateTrainer(SeparateHooks, Wired):
    pass


def train(config: DictConfig, session: Session, subclass: type | None = None) -> None:
    cls = SeparateTrainer
    if subclass not in (None, verl_compat.SeparateRayPPOTrainer):
        # The user's overrides come before our wiring, which comes before verl's class.
        cls = type(subclass.__name__, (SeparateHooks, subclass, Wired), {})  # type: ignore[assignment]
    workers, group_class = verl_compat.create_role_worker_mapping(config)
    if Role.Actor in workers:
        # The name under which verl's constructor and `_init_models` look for the actor.
        workers[Role.ActorRollout] = workers.pop(Role.Actor)
    roles = [*workers, *([Role.RewardModel] if verl_compat.need_reward_model(config) else [])]
    parts.validate(config)
    cls(
        role_worker_mapping=workers,
        resource_pool_manager=verl_compat.create_resource_pool_manager(config, roles),
        ray_worker_group_cls=group_class,
        **parts.data_and_rewards(config),
    ).train(session)
