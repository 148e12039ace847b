"""Where the inference servers go, and whether they may: on GPUs of their own, or on those of a worker group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from verl_compat.cluster import placement, pools
from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.detection import detect
from verl_compat.job_config.engines import ROLLOUT
from verl_compat.job_config.settling import check_replicas

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.installed.protocols import Replica, WorkerGroup

# What the agent loops read, and not the servers.
_FREE_TO_CHANGE = ("temperature", "top_p", "top_k", "n", "calculate_log_probs", "agent", "multi_turn", "val_kwargs")


def check_hybrid(config: DictConfig, gpus: int) -> None:
    section = config.actor_rollout_ref.rollout
    backend = section.get("checkpoint_engine", {}).get("backend", "naive")
    if backend != "naive" or not config.actor_rollout_ref.hybrid_engine:
        raise ConfigError(
            "A Rollout with workers shares their GPUs, so it needs actor_rollout_ref.hybrid_engine=true and "
            f"{ROLLOUT}.checkpoint_engine.backend=naive. For GPUs of its own, use verl_compat.run(mode='separate')."
        )
    check_replicas(section, gpus)


def standalone_pools(config: DictConfig) -> list[placement.Pool]:
    """The pools of the replicas that `settling.place_standalone` has placed."""
    section = config.actor_rollout_ref.rollout
    return pools.replica_pools("rollout_pool", section, section if section.get("nnodes") else config.trainer)


@dataclass
class Servers:
    """What a worker group remembers of the servers that it has had."""

    section: DictConfig
    # None unless they outlast their Rollout.
    replicas: list[Replica] | None
    in_use: bool = True

    def release(self) -> None:
        self.in_use = False


def stays_in_workers(config: DictConfig) -> bool:
    return choices.rollout_name(config) == "vllm" and not traits.PUSHES_WEIGHTS


def earlier_servers(group: WorkerGroup) -> Servers | None:
    return vars(group).get("verl_compat_servers")


def remember(group: WorkerGroup, servers: Servers) -> None:
    vars(group)["verl_compat_servers"] = servers


def check_takeover(servers: Servers, config: DictConfig) -> None:
    if servers.in_use:
        raise ConfigError("These workers already have an open Rollout. Use it, or close it first.")
    if servers.replicas is None:
        return
    old, new = servers.section, config.actor_rollout_ref.rollout
    for key in sorted({*old, *new}.difference(_FREE_TO_CHANGE), key=str):
        if (kept := old.get(key)) != new.get(key):
            raise ConfigError(
                f"On verl {detect().version} vLLM starts once inside these workers, so a later Rollout cannot "
                f"change actor_rollout_ref.rollout.{key!s}. Keep it at {kept}, or create new Workers."
            )
