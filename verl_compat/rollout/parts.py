"""What each generation of verl's rollout is reduced to, and what their builders share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from omegaconf import DictConfig


@dataclass(frozen=True)
class Parts:
    manager: Any
    client: Any
    replicas: list[Any]
    # Loads the trainer's weights into sleeping replicas, which wakes them.
    load_weights: Callable[[int], object]
    sleep: Callable[[], object]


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
