"""The pools and worker classes of a job whose trainer and rollout are separate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from omegaconf import DictConfig, OmegaConf

from verl_compat.detection import detect
from verl_compat.errors import ConfigError
from verl_compat.native import choices, lookup, traits

WORKER_CHOICE = "trainer.use_legacy_worker_impl"
_TRAINER_ROLES = ("Actor", "ActorRollout", "ActorRolloutRef", "Critic", "RefPolicy")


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
    return lookup.load_stable("ResourcePoolManager")(resource_pool_spec=sizes, mapping=mapping)


def worker_classes(config: DictConfig) -> tuple[dict[Any, Any], type]:
    """The actor class of each training role, and the worker group class."""
    home = "verl.experimental.separation.utils" if traits.PUSHES_WEIGHTS else f"{__package__}.trainer.backport.workers"
    workers, group_class = lookup.load(f"{home}:create_role_worker_mapping")(config)
    return _WorkerClasses(workers), group_class


def must_switch_workers(config: DictConfig) -> bool:
    """Whether the job has the default workers of 0.7.1, which have no checkpoint engine."""
    if not (traits.PUSHES_WEIGHTS and traits.LEGACY_WORKERS):
        return False
    choice = OmegaConf.select(config, WORKER_CHOICE, default="auto")
    if choice not in ("auto", "disable"):
        raise ConfigError(
            f"{WORKER_CHOICE} is {choice!r}, but on verl {detect().version} only engine workers can reach a "
            f"rollout on other GPUs. Set it to 'disable'."
        )
    return choice == "auto"


class _WorkerClasses(dict[Any, Any]):
    def __missing__(self, role: Any) -> NoReturn:
        if getattr(role, "name", None) in ("Rollout", "RewardModel"):
            raise KeyError(f"Role.{role.name} runs as servers and has no worker class. Use verl_compat.Rollout.create.")
        raise KeyError(role)


def _pool_of(role: Any, config: DictConfig) -> tuple[str, str]:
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


def _count(config: DictConfig, key: str, role: Any) -> int:
    value = OmegaConf.select(config, key)
    if type(value) is not int or value < 1:
        found = "is not set" if value is None else f"is {value!r}"
        raise ConfigError(f"Role.{role.name} needs a pool, but {key} {found}. Set it to a whole number above 0.")
    return value
