"""SeparateRayPPOTrainer, verl's or ours, with the rollout on GPUs of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from omegaconf import DictConfig
from verl.trainer.ppo.utils import Role

from verl_compat.installed import choices, lookup, traits
from verl_compat.trainer.loops import parts
from verl_compat.trainer.loops.lockstep import Lockstep
from verl_compat.workers import roles

if TYPE_CHECKING:
    from verl_compat.trainer.session import Session

if TYPE_CHECKING or traits.PUSHES_WEIGHTS:
    from verl_compat.trainer.loops.wiring import WiredSeparateTrainer as Wired
else:
    from verl_compat.trainer.loops.backport.ray_trainer import SeparateRayPPOTrainer as Wired


class SeparateHooks(Lockstep):
    rollout_on_own_gpus = True

    def _init_async_rollout_manager(self) -> None:
        with self.session.awaiting_rollout(on_own_gpus=True):
            super()._init_async_rollout_manager()


class SeparateTrainer(SeparateHooks, Wired):
    pass


def train(config: DictConfig, session: Session, subclass: type | None = None) -> None:
    cls = SeparateTrainer
    if subclass not in (None, lookup.load_stable("SeparateRayPPOTrainer")):
        # The user's overrides come before our wiring, which comes before verl's class.
        cls = type(subclass.__name__, (SeparateHooks, subclass, Wired), {})  # type: ignore[assignment]
    workers, group_class = roles.worker_classes(config)
    if Role.Actor in workers:
        # The name under which verl's constructor and `_init_models` look for the actor.
        workers[Role.ActorRollout] = workers.pop(Role.Actor)
    pooled = [*workers, *([Role.RewardModel] if choices.needs_reward_model(config) else [])]
    parts.validate(config)
    cls(
        role_worker_mapping=workers,
        resource_pool_manager=roles.create_resource_pool_manager(config, pooled),
        ray_worker_group_cls=group_class,
        **parts.data_and_rewards(config),
    ).train(session)
