"""What each generation of verl's rollout is reduced to, and what their builders share."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from verl_compat.cluster import placement
from verl_compat.cluster.placement import owning_strays as owning_strays
from verl_compat.native.choices import configured_class as configured_class


@dataclass(frozen=True)
class Parts:
    manager: Any
    client: Any
    replicas: list[Any]
    # Loads the trainer's weights into sleeping replicas, which wakes them.
    load_weights: Callable[[int], object]
    sleep: Callable[[], object]


def own_replicas(replicas: list[Any], cleanup: ExitStack) -> None:
    """Have `cleanup` end the servers, and the workers that the replicas made for themselves."""
    for replica in replicas:
        if replica.rollout_mode.value != "hybrid":
            cleanup.callback(placement.kill, replica.workers)
    cleanup.callback(placement.kill, [server for replica in replicas for server in replica.servers])
