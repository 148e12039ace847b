"""Starts verl's worker groups."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import placement
from verl_compat.native.workers import mends

if TYPE_CHECKING:
    from omegaconf import DictConfig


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
    cleanup.callback(placement.kill, group.workers)
    mends.before_models(group, config)
    return group.spawn(prefix_set=roles.keys())
