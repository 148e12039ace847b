"""Takes GPUs and actors from Ray, and gives them back."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from verl_compat import probes
from verl_compat.errors import ConfigError
from verl_compat.native import patches

if TYPE_CHECKING:
    from omegaconf import DictConfig

# The training workers, a reward model and one more group of the user's can share a GPU.
GROUPS_PER_GPU = 3
RELEASE_SECONDS = 5


def connect(config: DictConfig) -> None:
    """Start or join Ray as verl's entry point does, unless this process is connected already."""
    import ray
    from omegaconf import OmegaConf
    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    if ray.is_initialized():
        return
    rollout = config.actor_rollout_ref.rollout
    if rollout.get("full_determinism"):
        # verl's runtime environment carries these to the workers.
        os.environ.update(VERL_FULL_DETERMINISM="1", VLLM_BATCH_INVARIANT="1", PYTHONHASHSEED=str(rollout.seed))
    arguments = [config] if probes.takes("verl.trainer.constants_ppo:get_ppo_ray_runtime_env", "config") else []
    options = OmegaConf.merge({"runtime_env": get_ppo_ray_runtime_env(*arguments)}, config.ray_kwargs.ray_init)
    plain: Any = OmegaConf.to_container(options, resolve=True)
    ray.init(**plain)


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


def create_pool(name: str, shape: list[int], cleanup: ExitStack) -> Any:
    import ray
    from verl.single_controller.ray import RayResourcePool

    require_free(sum(shape))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = [int(min(_gpus(node), node.get("CPU", 0) // GROUPS_PER_GPU)) for node in nodes]
    if sum(gpus // shape[0] for gpus in room) < len(shape):
        raise ConfigError(
            f"{name} needs {len(shape)} x {shape[0]} GPUs, each set on one node with {GROUPS_PER_GPU} CPUs a GPU, "
            f"and Ray's nodes have room for {room}. Change nnodes and n_gpus_per_node to fit."
        )
    pool = RayResourcePool(shape, name_prefix=name, max_colocate_count=GROUPS_PER_GPU)
    cleanup.callback(lambda: remove_groups(pool.pgs or []))
    return pool


def group_options(config: DictConfig) -> dict[str, Any]:
    """The arguments of RayWorkerGroup that verl's trainer takes from the config."""
    from omegaconf import OmegaConf

    options = {"device_name": config.trainer.device}
    if (timeout := config.trainer.get("ray_wait_register_center_timeout")) is not None:
        options["ray_wait_register_center_timeout"] = timeout
    profiler = config.global_profiler
    if profiler.steps is not None:
        options["profile_steps"] = profiler.steps
        if profiler.tool == "nsys":
            nsight = profiler.global_tool_config.nsys.worker_nsight_options
            options["worker_nsight_options"] = OmegaConf.to_container(nsight)
    return options


def start_group(config: DictConfig, pool: Any, roles: dict[str, Any], cleanup: ExitStack) -> dict[str, Any]:
    """Start one process on each GPU of `pool`, shared by all `roles`. Returns a worker group for each role."""
    from verl.single_controller.ray import RayWorkerGroup, create_colocated_worker_cls

    group = RayWorkerGroup(pool, create_colocated_worker_cls(roles), **group_options(config))
    cleanup.callback(kill, group.workers)
    groups = group.spawn(prefix_set=roles.keys())
    patches.mend_critic(groups, config)
    return groups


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
    expected = _free_gpus() + sum(_gpus(bundle) for group in groups for bundle in group.bundle_specs)
    for group in groups:
        ray.util.remove_placement_group(group)
    # Ray's count lags, and verl trusts it. Another job may take the GPUs first, so the wait has an end.
    deadline = time.monotonic() + RELEASE_SECONDS
    while _free_gpus() < min(expected, _gpus(ray.cluster_resources())) and time.monotonic() < deadline:
        time.sleep(0.02)


def _free_gpus() -> float:
    import ray

    return _gpus(ray.available_resources())


def _gpus(resources: dict[str, float]) -> float:
    return resources.get("GPU", 0) + resources.get("NPU", 0)
