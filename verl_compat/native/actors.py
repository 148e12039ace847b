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
    in_each(group.workers, on_role("actor", change))


def on_role(role: str, change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a process of a worker group. `change` gets its worker for `role`, which is `actor` or `critic`."""
    return partial(_on_role, role, change)


def installer(module: str, **options: Any) -> Callable[[Any], None]:
    """Calls `install(worker, **options)` of a module whose imports only a worker can satisfy."""
    return partial(_install, module, options)


def _on_role(role: str, change: Callable[[Any], Any], process: Any) -> Any:
    workers = getattr(process, "worker_dict", None) or getattr(process, "fused_worker_dict", None) or {"": process}
    if role == "critic":
        return change(workers.get("critic") or next(iter(workers.values())))
    return next((change(worker) for worker in workers.values() if getattr(worker, "_is_actor", False)), None)


def _install(module: str, options: dict[str, Any], worker: Any) -> None:
    import_module(f"{__package__}.{module}").install(worker, **options)
