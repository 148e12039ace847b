"""Which roles a job has, and their pools and worker classes when trainer and rollout are separate."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NoReturn

from omegaconf import DictConfig, OmegaConf

from verl_compat.config.building import refuse_losses
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed import choices, lookup, traits
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from ray.actor import ActorClass
    from verl.trainer.ppo.ray_trainer import ResourcePoolManager
    from verl.trainer.ppo.utils import Role

_TRAINER_ROLES = ("Actor", "ActorRollout", "ActorRolloutRef", "Critic", "RefPolicy")


def need_reference_policy(config: DictConfig) -> bool:
    """Whether the job has a KL term, in its reward or in its loss."""
    _refuse_role_mapping(config, "need_reference_policy")
    return choices.needs_reference_policy(config)


def need_reward_model(config: DictConfig) -> bool:
    """Whether the job scores with a reward model."""
    _refuse_role_mapping(config, "need_reward_model")
    return choices.needs_reward_model(config)


def create_role_worker_mapping(config: DictConfig) -> tuple[dict[Role, ActorClass], type]:
    """The actor class of each training role of a SeparateRayPPOTrainer, and the worker group class.

    Rollout and the reward model run as servers, so they have no worker class.
    """
    if choices.must_switch_workers(config):
        # The engine workers read other keys, so the switch must not leave a setting behind.
        switched = deepcopy(config)
        OmegaConf.update(switched, choices.WORKER_CHOICE, "disable", force_add=True)
        refuse_losses(switched)
        # In place, since verl's trainer reads the key later to decide what to send its workers.
        OmegaConf.update(config, choices.WORKER_CHOICE, "disable", force_add=True)
        warnings.warn(
            f"{choices.WORKER_CHOICE} was 'auto' and is now 'disable': verl {detect().version} separates trainer and "
            "rollout only with its engine workers.",
            VerlCompatWarning,
            stacklevel=2,
        )
    return worker_classes(config)


def _refuse_role_mapping(config: object, function: str) -> None:
    if isinstance(config, Mapping) and not isinstance(config, DictConfig):
        raise TypeError(f"{function} takes the job's DictConfig on every release, not a role mapping or a dict.")


def create_resource_pool_manager(config: DictConfig, roles: Iterable[Role]) -> ResourcePoolManager:
    """verl's ResourcePoolManager with a pool for every one of ``roles``, or a ConfigError.

    Training roles share ``trainer_pool``. ``Role.Rollout`` gets ``rollout_pool``, so leave it out when
    standalone replicas reserve their own GPUs. A reward model shares the trainer's pool unless its
    ``enable_resource_pool`` is set.
    """
    sizes, mapping = {}, {}
    for role in roles:
        pool, section = _pool_of(role, config)
        nodes, gpus = (_count(config, f"{section}.{key}", role) for key in ("nnodes", "n_gpus_per_node"))
        sizes[pool], mapping[role] = [gpus] * nodes, pool
    return lookup.load_stable("ResourcePoolManager")(resource_pool_spec=sizes, mapping=mapping)


def worker_classes(config: DictConfig) -> tuple[dict[Role, ActorClass], type]:
    """The actor class of each training role, and the worker group class."""
    home = (
        "verl.experimental.separation.utils" if traits.PUSHES_WEIGHTS else "verl_compat.trainer.loops.backport.workers"
    )
    workers, group_class = lookup.load(f"{home}:create_role_worker_mapping")(config)
    return _WorkerClasses(workers), group_class


class _WorkerClasses(dict[Any, Any]):
    def __missing__(self, role: Role) -> NoReturn:
        if getattr(role, "name", None) in ("Rollout", "RewardModel"):
            raise KeyError(f"Role.{role.name} runs as servers and has no worker class. Use verl_compat.Rollout.create.")
        raise KeyError(role)


def _pool_of(role: Role, config: DictConfig) -> tuple[str, str]:
    """The pool's name, and the config section that gives its size."""
    name = getattr(role, "name", None)
    if name == "Rollout":
        return "rollout_pool", "rollout"
    if name == "TeacherModel":
        return "teacher_pool", "distillation"
    section, reward_model = choices.reward_model_section(config)
    if name == "RewardModel" and reward_model.get("enable_resource_pool"):
        return "reward_pool", section
    if name == "RewardModel" or name in _TRAINER_ROLES:
        return "trainer_pool", "trainer"
    known = ", ".join(f"Role.{other}" for other in (*_TRAINER_ROLES, "Rollout", "RewardModel", "TeacherModel"))
    raise ConfigError(f"There is no pool for {role!r}. Ask for any of {known}, or build a ResourcePoolManager.")


def _count(config: DictConfig, key: str, role: Role) -> int:
    value = OmegaConf.select(config, key)
    if type(value) is not int or value < 1:
        found = "is not set" if value is None else f"is {value!r}"
        raise ConfigError(f"Role.{role.name} needs a pool, but {key} {found}. Set it to a whole number above 0.")
    return value
