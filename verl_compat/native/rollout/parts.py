"""What each generation of verl's rollout is reduced to, and what their builders share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from verl_compat.cluster.placement import owning_strays as owning_strays
from verl_compat.native.choices import configured_class as configured_class
from verl_compat.native.replicas import own_replicas as own_replicas


@dataclass(frozen=True)
class Parts:
    manager: Any
    client: Any
    replicas: list[Any]
    # Loads the trainer's weights into sleeping replicas, which wakes them.
    load_weights: Callable[[int], object]
    sleep: Callable[[], object]
