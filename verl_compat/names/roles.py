"""Which roles a job has, and their pools and worker classes when trainer and rollout are separate."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, NoReturn

from omegaconf import DictConfig, OmegaConf

import verl_compat
from verl_compat import probes
from verl_compat.config.building import refuse_losses
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.names.lookup import load

_TRAINER_ROLES = ("Actor", "ActorRollout", "ActorRolloutRef", "Critic", "RefPolicy")
_SEPARATION = "verl.experimental.separation.utils"


def need_reference_policy(config: DictConfig) -> bool:
    """Whether the job has a KL term, in its reward or in its loss."""
    _refuse_role_mapping(config, "need_reference_policy")
    return bool(config.algorithm.get("use_kl_in_reward") or config.actor_rollout_ref.actor.get("use_kl_loss"))


def need_reward_model(config: DictConfig) -> bool:
    """Whether the job scores with a reward model."""
    _refuse_role_mapping(config, "need_reward_model")
    return bool(reward_model_section(config)[1].get("enable"))


def reward_model_section(config: DictConfig) -> tuple[str, DictConfig]:
    """The key and the settings of the reward model. From 0.7.1 the old section holds only null stubs."""
    key = "reward_model" if OmegaConf.select(config, "reward.reward_model") is None else "reward.reward_model"
    return key, OmegaConf.select(config, key, default=OmegaConf.create())


def create_resource_pool_manager(config: DictConfig, roles: Iterable[Any]) -> Any:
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
    return verl_compat.ResourcePoolManager(resource_pool_spec=sizes, mapping=mapping)


def create_role_worker_mapping(config: DictConfig) -> tuple[dict[Any, Any], type]:
    """The actor class of each training role of a SeparateRayPPOTrainer, and the worker group class.

    Rollout and the reward model run as servers, so they have no worker class.
    """
    home = _SEPARATION if probes.exists(_SEPARATION) else "verl_compat.trainer.backport.workers"
    if home == _SEPARATION and probes.exists("verl.workers.fsdp_workers"):
        _choose_engine_workers(config)
    workers, group_class = load(f"{home}:create_role_worker_mapping")(config)
    return _WorkerClasses(workers), group_class


class _WorkerClasses(dict[Any, Any]):
    def __missing__(self, role: Any) -> NoReturn:
        if getattr(role, "name", None) in ("Rollout", "RewardModel"):
            raise KeyError(f"Role.{role.name} runs as servers and has no worker class. Use verl_compat.Rollout.create.")
        raise KeyError(role)


def _choose_engine_workers(config: DictConfig) -> None:
    """0.7.1 separates only engine workers, and its trainer reads this key later to decide what to send them."""
    key = "trainer.use_legacy_worker_impl"
    choice = OmegaConf.select(config, key, default="auto")
    if choice == "disable":
        return
    reason = f"verl {verl_compat.detect().version} separates trainer and rollout only with its engine workers"
    if choice != "auto":
        raise ConfigError(f"{key} is {choice!r}, but {reason}. Set it to 'disable'.")
    # The engine workers read other keys, so the switch must not leave a setting behind.
    chosen = deepcopy(config)
    OmegaConf.update(chosen, key, "disable", force_add=True)
    refuse_losses(chosen)
    OmegaConf.update(config, key, "disable", force_add=True)
    warnings.warn(f"{key} was 'auto' and is now 'disable': {reason}.", VerlCompatWarning, stacklevel=3)


def _pool_of(role: Any, config: DictConfig) -> tuple[str, str]:
    """The pool's name, and the config section that gives its size."""
    name = getattr(role, "name", None)
    if name == "Rollout":
        return "rollout_pool", "rollout"
    if name == "TeacherModel":
        return "teacher_pool", "distillation"
    section, reward_model = reward_model_section(config)
    if name == "RewardModel" and reward_model.get("enable_resource_pool"):
        return "reward_pool", section
    if name == "RewardModel" or name in _TRAINER_ROLES:
        return "trainer_pool", "trainer"
    known = ", ".join(f"Role.{other}" for other in (*_TRAINER_ROLES, "Rollout", "RewardModel", "TeacherModel"))
    raise ConfigError(f"There is no pool for {role!r}. Ask for any of {known}, or build a ResourcePoolManager.")


def _count(config: DictConfig, key: str, role: Any) -> int:
    value = OmegaConf.select(config, key)
    if type(value) is not int or value < 1:
        found = "is not set" if value is None else f"is {value!r}"
        raise ConfigError(f"Role.{role.name} needs a pool, but {key} {found}. Set it to a whole number above 0.")
    return value


def _refuse_role_mapping(config: Any, function: str) -> None:
    if isinstance(config, Mapping) and not isinstance(config, DictConfig):
        raise TypeError(f"{function} takes the job's DictConfig on every release, not a role mapping or a dict.")
