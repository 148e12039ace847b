"""verl's RayPPOTrainer, with the rollout on the trainer's GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig
from verl.trainer.ppo.ray_trainer import RayPPOTrainer

from verl_compat.installed import choices
from verl_compat.job_config import modes
from verl_compat.reward import legacy
from verl_compat.trainer.loops import parts
from verl_compat.trainer.loops.lockstep import Lockstep
from verl_compat.trainer.loops.task_runner import TaskRunner

if TYPE_CHECKING:
    from verl_compat.trainer.session import Session

# Each release has some of these.
_OPTIONAL_ROLES = ("add_reward_model_worker", "add_reward_model_resource_pool", "add_teacher_model_resource_pool")


class ColocatedTrainer(Lockstep, RayPPOTrainer):
    pass


def train(config: DictConfig, session: Session) -> None:
    arguments = parts.data_and_rewards(config)
    if not choices.uses_servers(config) and _names_agent_loops(arguments):
        modes.switch_to_servers(config)
        arguments = parts.data_and_rewards(config)
    runner = TaskRunner()
    actor_class, group_class = runner.add_actor_rollout_worker(config)
    runner.add_critic_worker(config)
    for name in _OPTIONAL_ROLES:
        if hasattr(runner, name):
            getattr(runner, name)(config)
    runner.add_ref_policy_worker(config, actor_class)
    parts.validate(config)
    manager = runner.init_resource_pool_mgr(config)
    # Only now, since the pools are made from the key that this changes.
    legacy.keep_from_agent_loops(config)
    ColocatedTrainer(
        role_worker_mapping=runner.role_worker_mapping,
        resource_pool_manager=manager,
        ray_worker_group_cls=group_class,
        **arguments,
    ).train(session)


def _names_agent_loops(arguments: dict[str, Any]) -> bool:
    return any(len(rows) and "agent_name" in rows[0] for rows in (arguments["train_dataset"], arguments["val_dataset"]))
