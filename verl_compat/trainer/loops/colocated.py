"""verl's RayPPOTrainer, with the rollout on the trainer's GPUs."""

from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.ray_trainer import RayPPOTrainer

import verl_compat
from verl_compat.native import settings as mends
from verl_compat.rollout import reward
from verl_compat.trainer import settings
from verl_compat.trainer.loops import parts
from verl_compat.trainer.loops.lockstep import Lockstep
from verl_compat.trainer.session import Session

# Each release has some of these.
_OPTIONAL_ROLES = ("add_reward_model_worker", "add_reward_model_resource_pool", "add_teacher_model_resource_pool")


class ColocatedTrainer(Lockstep, RayPPOTrainer):
    pass


def train(config: DictConfig, session: Session) -> None:
    arguments = parts.data_and_rewards(config)
    if config.actor_rollout_ref.rollout.mode != "async" and _names_agent_loops(arguments):
        settings.use_servers(config)
        mends.mend(config, verls_loop=True)
        arguments = parts.data_and_rewards(config)
    roles = verl_compat.TaskRunner()
    actor_class, group_class = roles.add_actor_rollout_worker(config)
    roles.add_critic_worker(config)
    for name in _OPTIONAL_ROLES:
        if hasattr(roles, name):
            getattr(roles, name)(config)
    roles.add_ref_policy_worker(config, actor_class)
    parts.validate(config)
    pools = roles.init_resource_pool_mgr(config)
    reward.keep_from_agent_loops(config)
    ColocatedTrainer(
        role_worker_mapping=roles.role_worker_mapping,
        resource_pool_manager=pools,
        ray_worker_group_cls=group_class,
        **arguments,
    ).train(session)


def _names_agent_loops(arguments: dict[str, Any]) -> bool:
    return any(len(rows) and "agent_name" in rows[0] for rows in (arguments["train_dataset"], arguments["val_dataset"]))
