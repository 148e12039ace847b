"""Takes GPUs and actors from Ray, and gives them back."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from omegaconf import DictConfig

# The training workers, a reward model and one more group of the user's can share a GPU.
GROUPS_PER_GPU = 3
RELEASE_SECONDS = 5
#: verl names a placement group after its pool, then this, then its shape.
GROUP_MARK = "verl_group_"


def pool_shape(section: DictConfig, name: str) -> list[int]:
    """The GPUs on each node, as the config's section `name` asks for them."""
    for key in ("n_gpus_per_node", "nnodes"):
        if not section[key] or section[key] < 1:
            raise ConfigError(f"{name}.{key} is {section[key]}, which leaves its pool empty. Set it to 1 or more.")
    return [section.n_gpus_per_node] * section.nnodes


def require_free(gpus: int) -> None:
    """Ray would wait for ever."""
    if gpus > (free := _free_gpus()):
        raise ConfigError(
            f"The job needs {gpus} more GPUs, and the Ray cluster has {free:g} free. "
            "Lower nnodes or n_gpus_per_node, or close what holds the others."
        )


def require_room(name: str, shape: list[int]) -> None:
    require_free(sum(shape))
    room = [int(min(gpus_in(node), node.get("CPU", 0) // GROUPS_PER_GPU)) for node in node_resources()]
    if sum(gpus // shape[0] for gpus in room) < len(shape):
        raise ConfigError(
            f"{name} needs {len(shape)} x {shape[0]} GPUs, each set on one node with {GROUPS_PER_GPU} CPUs a GPU, "
            f"and Ray's nodes have room for {room}. Change nnodes and n_gpus_per_node to fit."
        )


def node_resources() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def kill(actors: Iterable[Any]) -> None:
    """End the actors, and return when their names are free."""
    import ray

    if not ray.is_initialized():
        return
    doomed = list(actors)
    for actor in doomed:
        ray.kill(actor)
    for actor in doomed:
        with suppress(ray.exceptions.RayError):
            while True:
                ray.get(actor.__ray_ready__.remote(), timeout=RELEASE_SECONDS)


def remove_groups(groups: list[Any]) -> None:
    """Remove placement groups, and return when their GPUs are free."""
    import ray

    if not groups or not ray.is_initialized():
        return
    expected = _free_gpus() + sum(gpus_in(bundle) for group in groups for bundle in group.bundle_specs)
    for group in groups:
        ray.util.remove_placement_group(group)
    # Ray's count lags, and verl trusts it. Another job may take the GPUs first, so the wait has an end.
    _wait_until(lambda: _free_gpus() >= min(expected, gpus_in(ray.cluster_resources())))


@contextmanager
def owning_strays(cleanup: ExitStack) -> Iterator[None]:
    """Have `cleanup` end what verl starts in this block and returns no handle for, even if the block fails.

    Those are the pools of standalone replicas, and the reward model's router, which is a child process.
    """
    groups, children = group_names(), set(multiprocessing.active_children())
    try:
        yield
    finally:
        for process in set(multiprocessing.active_children()) - children:
            if process.daemon:
                cleanup.callback(process.kill)
        cleanup.callback(remove_groups, new_groups(groups, "rollout_pool_"))


def new_groups(earlier: set[str], prefix: str = "") -> list[Any]:
    import ray

    return [ray.util.get_placement_group(name) for name in group_names() - earlier if name.startswith(prefix)]


def wait_for_names(kept: set[str]) -> None:
    """Return when only the `kept` actors have names, since the next job needs the others'."""
    import ray

    _wait_until(lambda: not ray.is_initialized() or set(ray.util.list_named_actors()) <= kept)


def group_names() -> set[str]:
    """The placement groups that verl holds for this Ray job."""
    import ray

    if not ray.is_initialized():
        return set()
    job = ray.get_runtime_context().get_job_id()
    return {
        group["name"]
        for key, group in ray.util.placement_group_table().items()
        if key.endswith(job) and group["state"] != "REMOVED" and GROUP_MARK in group["name"]
    }


def _wait_until(done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + RELEASE_SECONDS
    while not done() and time.monotonic() < deadline:
        time.sleep(0.02)


def _free_gpus() -> float:
    import ray

    return gpus_in(ray.available_resources())


def gpus_in(resources: Mapping[str, float]) -> float:
    return resources.get("GPU", 0) + resources.get("NPU", 0)
