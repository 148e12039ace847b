"""Runs a function of ours inside verl's Ray actors, to change the objects that live there."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any


def in_each(actors: Iterable[Any], change: Callable[[Any], Any]) -> list[Any]:
    import ray

    return ray.get([actor.__ray_call__.remote(change) for actor in actors])


def in_actor_workers(group: Any, change: Callable[[Any], None]) -> None:
    """Several roles share each process of a worker group. `change` gets the actor's."""
    in_each(group.workers, partial(_on_actor_role, change))


def in_critic_workers(group: Any, change: Callable[[Any], None]) -> None:
    in_each(group.workers, partial(_on_critic_role, change))


def installer(module: str, **options: Any) -> Callable[[Any], None]:
    """Calls `install(worker, **options)` of a module whose imports only a worker can satisfy."""
    return partial(_install, module, options)


def _roles_in(process: Any) -> dict[str, Any]:
    return getattr(process, "worker_dict", None) or getattr(process, "fused_worker_dict", None) or {"": process}


def _on_actor_role(change: Callable[[Any], None], process: Any) -> None:
    for worker in _roles_in(process).values():
        if getattr(worker, "_is_actor", False):
            change(worker)


def _on_critic_role(change: Callable[[Any], None], process: Any) -> None:
    roles = _roles_in(process)
    change(roles.get("critic") or next(iter(roles.values())))


def _install(module: str, options: dict[str, Any], worker: Any) -> None:
    import_module(f"{__package__}.{module}").install(worker, **options)
