"""What each generation of verl's rollout is reduced to, and what their builders share."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from verl_compat.workers import placement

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


def configured_class(section: DictConfig, key: str, default: Any) -> Any:
    """The class that the config names under `key`, as verl's trainer would choose it."""
    if not (name := section.get(key)):
        return default
    from verl.utils.import_utils import load_class_from_fqn

    return load_class_from_fqn(name, default.__name__)


def own_replicas(replicas: list[Any], cleanup: ExitStack) -> None:
    """Have `cleanup` end the servers, and the workers that the replicas made for themselves."""
    for replica in replicas:
        if replica.rollout_mode.value != "hybrid":
            cleanup.callback(placement.kill, replica.workers)
    cleanup.callback(placement.kill, [server for replica in replicas for server in replica.servers])


@contextmanager
def owning_strays(cleanup: ExitStack) -> Iterator[None]:
    """Have `cleanup` end what verl starts in this block and hands no handle to, even if the block fails.

    Those are the pools of standalone replicas, and the reward model's router, which is a child process.
    """
    import ray

    groups, children = ray.util.placement_group_table(), set(multiprocessing.active_children())
    try:
        yield
    finally:
        for process in set(multiprocessing.active_children()) - children:
            if process.daemon:
                cleanup.callback(process.kill)
        ours = []
        for key, entry in ray.util.placement_group_table().items():
            if key not in groups and entry["name"].startswith("rollout_pool_"):
                # The table also lists other jobs' groups, which cannot be found by name.
                with suppress(ValueError):
                    if (group := ray.util.get_placement_group(entry["name"])).id.hex() == key:
                        ours.append(group)
        cleanup.callback(placement.remove_groups, ours)
