"""The trainer that touches its GPUs only while it holds the orchestrator's lock."""

from __future__ import annotations

import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from verl_compat import ConfigError, Trainer, UnavailableError, VerlCompatWarning, register_trainer
from verl_compat_adapters.timeslice.settings import (
    REQUIRE_PINNING,
    allows_unpinned_pools,
    read_settings,
    read_switch,
)

if TYPE_CHECKING:
    from verl_compat_adapters.timeslice.lock import GroupLock

_ENGINE = "actor_rollout_ref.rollout.checkpoint_engine"


@register_trainer("timeslice")
class TimesliceTrainer(Trainer):
    """Takes turns with the other jobs of its group. A subclass may override any hook and stays locked."""

    def gpu_lock(self) -> AbstractContextManager[object]:
        return nullcontext() if self._group_lock is None else self._group_lock.turn()

    def _leave_gpus(self) -> None:
        if lock := vars(self).get("_group_lock"):  # not made if the settings were refused
            lock.leave()

    @cached_property
    def _group_lock(self) -> GroupLock | None:
        if not read_switch("TIMESLICE_FULLY_ASYNC", default=True):
            _warn("TIMESLICE_FULLY_ASYNC is off, so this job takes no lock.")
            return None
        settings = read_settings()
        _check_job(self.config)
        if self.mode != "colocated" and not allows_unpinned_pools():
            _check_pins(self.config)
        try:
            from verl_compat_adapters.timeslice.lock import GroupLock
        except ModuleNotFoundError as error:
            raise UnavailableError(f"Time-slicing needs verl-compat's `timeslice` extra: {error}.") from error
        return GroupLock(settings)


def _check_job(config: DictConfig) -> None:
    for key in ("async_training.use_trainer_do_validate", "async_training.use_dynamic_resource_scheduling"):
        if OmegaConf.select(config, key):
            raise ConfigError(f"{key} lets the rollout use the trainer's GPUs between turns. Set it to false.")
    rebuild = f"{_ENGINE}.engine_kwargs.nccl.rebuild_group"
    if OmegaConf.select(config, f"{_ENGINE}.backend") == "nccl" and not OmegaConf.select(config, rebuild):
        raise ConfigError(f"A NCCL group that reaches the rollout cannot outlive a turn. Set {rebuild}=true.")
    unset = [name for name in ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE") if os.environ.get(name) != "0"]
    if unset and OmegaConf.select(config, "actor_rollout_ref.rollout.name") != "cpu":
        raise ConfigError(
            f"The orchestrator's GPU snapshots need {' and '.join(unset)} set to 0. "
            "Do that in the environment of the job's pods, or in ray_kwargs.ray_init.runtime_env.env_vars."
        )
    if read_switch("TIMESLICE_EMPTY_CACHE_BEFORE_YIELD", default=False):
        _warn("TIMESLICE_EMPTY_CACHE_BEFORE_YIELD frees nothing: the process that yields holds no GPU memory.")


def _check_pins(config: DictConfig) -> None:
    prefixes = tuple(config.get("ray_pg_extra_resources") or ())
    if not all(pool.startswith(prefixes) for pool in ("trainer_pool", "rollout_pool_0")):
        raise ConfigError(
            "The rollout runs without the lock, and Ray could put it on the shared GPUs. Pin trainer_pool and "
            f"rollout_pool with ray_pg_extra_resources. If no pool can land on the wrong GPUs, set {REQUIRE_PINNING}=0."
        )


def _warn(message: str) -> None:
    warnings.warn(message, VerlCompatWarning, stacklevel=2)
