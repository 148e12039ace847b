"""Up to 0.7.0 vLLM runs inside the training workers, and a process can start it only once.

So its servers last as long as the workers do, and each later `Rollout` takes them over.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from verl_compat.detection import detect
from verl_compat.errors import ConfigError
from verl_compat.native import choices, traits

if TYPE_CHECKING:
    from omegaconf import DictConfig

# What the agent loops read, and not the servers.
_FREE_TO_CHANGE = ("temperature", "top_p", "top_k", "n", "calculate_log_probs", "agent", "multi_turn", "val_kwargs")


@dataclass
class Servers:
    """What a worker group remembers of the servers that it has had."""

    section: DictConfig
    # None unless they outlast their Rollout.
    replicas: list[Any] | None
    in_use: bool = True

    def release(self) -> None:
        self.in_use = False


def stays_in_workers(config: DictConfig) -> bool:
    return choices.rollout_name(config) == "vllm" and not traits.PUSHES_WEIGHTS


def earlier_servers(group: Any) -> Servers | None:
    return vars(group).get("verl_compat_servers")


def remember(group: Any, servers: Servers) -> None:
    group.verl_compat_servers = servers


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
