"""Finds room in the cluster for a job's pools and actors, waits for an autoscaler, and gives the room back."""

from __future__ import annotations

import json
import logging
import multiprocessing
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray import ObjectRef
    from ray.actor import ActorHandle
    from ray.util.placement_group import PlacementGroup

    from verl_compat.installed.protocols import Replica


# The training workers, a reward model and one more group of the user's can share a GPU.
GROUPS_PER_GPU = 3
RELEASE_SECONDS = 5
#: verl names a placement group after its pool, then this, then its shape.
GROUP_MARK = "verl_group_"
#: How long a job waits for resources that are neither free nor on their way.
PATIENCE_SECONDS = 30
REMINDER_SECONDS = 60
#: The ids of the actors that this process has ended on purpose.
KILLED: set[str] = set()
# A cluster of fixed size has an autoscaler too, which only watches. These are its names for the nodes.
_WATCHED_NODE = re.compile(r"node_[0-9a-f]+|local\.cluster\.node|ray\.head\.default|")

logger = logging.getLogger(__name__)
Answer = TypeVar("Answer")


class Pool(NamedTuple):
    name: str
    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


def pool_shape(section: DictConfig, name: str) -> list[int]:
    """The GPUs on each node, as the config's section `name` asks for them."""
    for key in ("n_gpus_per_node", "nnodes"):
        if not section[key] or section[key] < 1:
            raise ConfigError(f"{name}.{key} is {section[key]}, which leaves its pool empty. Set it to 1 or more.")
    return [section.n_gpus_per_node] * section.nnodes


def require_pools(
    pools: Sequence[Pool],
    *,
    cpus_per_gpu: int = 1,
    extras: Mapping[str, Mapping[str, float]] | None = None,
    check_extras: Callable[[], None] = lambda: None,
) -> None:
    """Refuse pools that Ray would wait for without end, or wait for an autoscaler to bring their nodes.

    `extras` has the further resources that each GPU of a pool takes, and `check_extras` raises if those are lacking.
    """
    import ray

    for pool in pools:
        refuse_taken_name(pool.name + GROUP_MARK)

    def check() -> None:
        check_extras()
        check_fit(pools, list(from_inside(_free_resources).values()), cpus_per_gpu)

    try:
        return check()
    except ConfigError:
        if not _can_autoscale():
            raise
    # An autoscaler acts only on requests, and verl makes none before it has counted enough GPUs.
    groups = []
    try:
        for pool in pools:
            bundle = {"GPU": 1, "CPU": cpus_per_gpu, **(extras or {}).get(pool.name, {})}
            groups += [
                ray.util.placement_group([bundle] * pool.gpus_per_node, "STRICT_PACK") for _ in range(pool.nodes)
            ]
        await_groups(groups, _described(pools))
    finally:
        remove_groups(groups)
    _wait_until(lambda: _passes(check))
    check()


@contextmanager
def holding_nodes(gpus: int) -> Iterator[None]:
    """In here an autoscaler leaves the free GPUs in the cluster, until this job has made pools with `gpus` more.

    Imports, data and the first models can take minutes, and KubeRay removes a node that has been idle for one.
    """
    import ray

    # The tasks take no GPU, since verl counts the free ones.
    needed = gpus and _can_autoscale()
    tasks = start_beside_free_gpus(partial(_stay_until, _pool_gpus() + gpus), max_retries=0) if needed else []
    try:
        yield
    finally:
        for task in tasks if ray.is_initialized() else ():
            ray.cancel(task)


def _stay_until(gpus: float) -> None:
    while _pool_gpus() < gpus:
        time.sleep(RELEASE_SECONDS)


def _pool_gpus() -> float:
    placed = [group for group in _own_groups() if group["state"] == "CREATED"]
    return sum(gpus_in(bundle) for group in placed for bundle in group["bundles"].values())


def start_beside_free_gpus(function: Callable[[], object], **options: object) -> list[ObjectRef]:
    """A task on each node where a new pool could go."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, **options)(lambda: function())
    nodes = [node for node, free in from_inside(_free_resources).items() if gpus_in(free)]
    return [task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n, soft=False)).remote() for n in nodes]


def from_inside(question: Callable[[], Answer]) -> Answer:
    """A driver that came through Ray Client has none of Ray's own state, so there a task asks."""
    from ray._private.client_mode_hook import client_mode_wrap

    return client_mode_wrap(question)()


def refuse_taken_name(prefix: str) -> None:
    """verl gives its pools and servers fixed names, so two jobs that need the same ones need a Ray namespace each."""
    import ray

    def is_free() -> bool:
        for group in ray.util.placement_group_table().values():
            if group["state"] != "REMOVED" and group["name"].startswith(prefix):
                # This looks only in our own namespace.
                with suppress(ValueError):
                    ray.util.get_placement_group(group["name"])
                    return False
        return True

    # A job that has just been killed gives its names back a moment later.
    if not _wait_until(is_free):
        raise ConfigError(
            f"Another job holds verl's {prefix.partition(GROUP_MARK)[0]} in the Ray namespace "
            f"{ray.get_runtime_context().namespace}. Close it, or start this job from another process, with another "
            "namespace or with none (in ray.init, or ray_kwargs.ray_init.namespace)."
        )


def check_fit(pools: Sequence[Pool], nodes: Sequence[Mapping[str, float]], cpus_per_gpu: int = 1) -> None:
    """`nodes` holds each node's free resources."""
    wanted, free = sum(pool.gpus for pool in pools), sum(map(gpus_in, nodes))
    if wanted > free:
        raise ConfigError(
            f"The job needs {wanted} more GPUs, and the Ray cluster has {free:g} free. "
            "Lower nnodes or n_gpus_per_node, or close what holds the others."
        )
    room = [int(min(gpus_in(node), node.get("CPU", 0) // cpus_per_gpu)) for node in nodes]
    for size in sorted({pool.gpus_per_node for pool in pools} - {0}, reverse=True):
        large = [pool for pool in pools if pool.gpus_per_node >= size]
        if sum(gpus // size for gpus in room) < sum(pool.nodes * (pool.gpus_per_node // size) for pool in large):
            raise ConfigError(
                f"{_described(large)}, each set on one node with {cpus_per_gpu} CPU{'s' * (cpus_per_gpu > 1)} a GPU, "
                f"and Ray's nodes have room for {room}. Change nnodes and n_gpus_per_node to fit."
            )


def await_groups(groups: Sequence[PlacementGroup], need: str, seconds: float | None = None) -> bool:
    """Whether Ray places the groups within `seconds`. The time does not run while nodes are starting."""
    patience = PATIENCE_SECONDS if seconds is None else seconds
    deadline, reminder = time.monotonic() + patience, 0.0
    while not all(group.wait(1) for group in groups):
        now = time.monotonic()
        if nodes_are_coming():
            deadline = now + patience
        if now > deadline:
            return False
        if now >= reminder and _can_autoscale():
            logger.warning("Waiting for Ray's autoscaler to add nodes: %s. See `ray status`.", need)
            reminder = now + REMINDER_SECONDS
    return True


def _free_resources() -> dict[str, dict[str, float]]:
    from ray._private import state

    return state.available_resources_per_node()


def node_resources() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def kill(actors: Iterable[ActorHandle]) -> None:
    """End the actors, and return when their names are free."""
    import ray

    if not ray.is_initialized():
        return
    doomed = list(actors)
    for actor in doomed:
        KILLED.add(actor._actor_id.hex())
        ray.kill(actor)
    for actor in doomed:
        with suppress(ray.exceptions.RayError):
            while True:
                ray.get(actor.__ray_ready__.remote(), timeout=RELEASE_SECONDS)


def remove_groups(groups: list[PlacementGroup]) -> None:
    """Remove placement groups, and return when their GPUs are free."""
    import ray

    if not groups or not ray.is_initialized():
        return
    placed = [group for group in groups if ray.util.placement_group_table(group)["state"] != "PENDING"]
    expected = _free_gpus() + sum(gpus_in(bundle) for group in placed for bundle in group.bundle_specs)
    for group in groups:
        ray.util.remove_placement_group(group)
    # Ray's count lags, and verl trusts it. Another job may take the GPUs first, so the wait has an end.
    _wait_until(lambda: _free_gpus() >= min(expected, gpus_in(ray.cluster_resources())))


def own_replicas(replicas: Sequence[Replica], cleanup: ExitStack) -> None:
    """Have `cleanup` end the servers, and the workers that the replicas made for themselves."""
    for replica in replicas:
        if replica.rollout_mode.value != "hybrid":
            cleanup.callback(kill, replica.workers)
    cleanup.callback(kill, [server for replica in replicas for server in replica.servers])


@contextmanager
def owning_leftovers(cleanup: ExitStack) -> Iterator[None]:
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


def new_groups(earlier: set[str], prefix: str = "") -> list[PlacementGroup]:
    import ray

    return [ray.util.get_placement_group(name) for name in group_names() - earlier if name.startswith(prefix)]


def wait_for_names(kept: set[str]) -> None:
    """Return when only the `kept` actors have names, since the next job needs the others'."""
    import ray

    if ray.is_initialized():
        from_inside(lambda: _end_nccl_stores(kept))
        _wait_until(lambda: set(ray.util.list_named_actors()) <= kept)


def _end_nccl_stores(kept: set[str]) -> None:
    """The ranks of verl's NCCL engine meet at a detached actor, which outlives them under a fixed name."""
    import ray

    for name in set(ray.util.list_named_actors()) - kept:
        with suppress(ValueError):
            actor = ray.get_actor(name)
            if actor._ray_actor_creation_function_descriptor.class_name == "NCCLUniqueIDStore":
                ray.kill(actor)


def group_names() -> set[str]:
    """The placement groups that verl holds for this Ray job."""
    import ray

    return {group["name"] for group in _own_groups() if group["state"] != "REMOVED"} if ray.is_initialized() else set()


def _own_groups() -> list[dict[str, Any]]:
    import ray

    job, table = ray.get_runtime_context().get_job_id(), ray.util.placement_group_table()
    return [group for key, group in table.items() if key.endswith(job) and GROUP_MARK in group["name"]]


def _described(pools: Sequence[Pool]) -> str:
    return " and ".join(f"{pool.name} needs {pool.nodes} x {pool.gpus_per_node} GPUs" for pool in pools)


def _passes(check: Callable[[], None]) -> bool:
    with suppress(ConfigError):
        check()
        return True
    return False


def _wait_until(done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + RELEASE_SECONDS
    while not (is_done := done()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_done


def _free_gpus() -> float:
    import ray

    return gpus_in(ray.available_resources())


def gpus_in(resources: Mapping[str, float]) -> float:
    return resources.get("GPU", 0) + resources.get("NPU", 0)


def _can_autoscale() -> bool:
    coming, kinds = from_inside(_report)
    return coming or not all(map(_WATCHED_NODE.fullmatch, kinds))


def nodes_are_coming() -> bool:
    return from_inside(_report)[0]


def _report() -> tuple[bool, list[str]]:
    """Whether nodes are starting, and the types of those that run."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental import internal_kv

    if text := internal_kv._internal_kv_get("__autoscaling_status"):
        report = json.loads(text).get("autoscaler_report") or {}
        coming = report.get("pending_nodes") or any((report.get("pending_launches") or {}).values())
        return bool(coming), list(report.get("active_nodes") or ())
    if not is_autoscaler_v2():
        return False, []
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    kinds = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
    return bool(status.pending_nodes or status.pending_launches), kinds
