"""Where the inference servers go, settled before any of them starts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from verl_compat.cluster import placement, pools
from verl_compat.errors import ConfigError
from verl_compat.installed.choices import PARALLEL_SIZES, replica_size

if TYPE_CHECKING:
    from omegaconf import DictConfig


SECTION = "actor_rollout_ref.rollout"


def check_hybrid(config: DictConfig, gpus: int) -> None:
    section = config.actor_rollout_ref.rollout
    backend = section.get("checkpoint_engine", {}).get("backend", "naive")
    if backend != "naive" or not config.actor_rollout_ref.hybrid_engine:
        raise ConfigError(
            "A Rollout with workers shares their GPUs, so it needs actor_rollout_ref.hybrid_engine=true and "
            f"{SECTION}.checkpoint_engine.backend=naive. For GPUs of its own, use verl_compat.run(mode='separate')."
        )
    _check_replicas(section, gpus)


def place_standalone(config: DictConfig) -> int:
    """Give the replicas the rollout's own nodes if it names any, or else the trainer's. Returns their GPUs."""
    section = config.actor_rollout_ref.rollout
    if section.get("nnodes"):
        shape = placement.pool_shape(section, SECTION)
    else:
        shape = placement.pool_shape(config.trainer, "trainer")
        # From 0.7.1 verl reads these, and not the trainer's.
        if "nnodes" in section:
            section.nnodes, section.n_gpus_per_node = len(shape), shape[0]
    _check_replicas(section, sum(shape))
    return sum(shape)


def standalone_pools(config: DictConfig) -> list[placement.Pool]:
    """The pools of the replicas that `place_standalone` has placed."""
    section = config.actor_rollout_ref.rollout
    return pools.replica_pools("rollout_pool", section, section if section.get("nnodes") else config.trainer)


def _check_replicas(section: DictConfig, gpus: int) -> None:
    # verl rounds the number of replicas down, even to none.
    if gpus % (size := replica_size(section)):
        raise ConfigError(
            f"{gpus} GPUs cannot be divided into replicas of {size}. "
            f"Change the number of GPUs, or {', '.join(PARALLEL_SIZES)} under {SECTION}."
        )
