"""The inference servers of a rollout or a reward model."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from verl_compat.cluster import placement


def own_replicas(replicas: list[Any], cleanup: ExitStack) -> None:
    """Have `cleanup` end the servers, and the workers that the replicas made for themselves."""
    for replica in replicas:
        if replica.rollout_mode.value != "hybrid":
            cleanup.callback(placement.kill, replica.workers)
    cleanup.callback(placement.kill, [server for replica in replicas for server in replica.servers])
