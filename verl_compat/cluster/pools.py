"""Joins Ray and makes resource pools, as the installed verl does."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import environment, pinning, placement, shutdown
from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.util.placement_group import PlacementGroup
    from verl.single_controller.ray import RayResourcePool

    from verl_compat.installed.choices import Mode
    from verl_compat.installed.protocols import Original


def connect(config: DictConfig) -> None:
    """Start or join Ray as verl's entry point does, unless this process is connected already."""
    import ray
    from ray._private.client_mode_hook import client_mode_should_convert

    if not ray.is_initialized():
        _start_or_join(config)
    shutdown.restore_sigterm()
    environment.start_vllm_on_v1.apply()
    if client_mode_should_convert():
        _sort_from_client.apply()


@patch("verl.single_controller.ray.base:sort_placement_group_by_node_ip")
def _sort_from_client(_sort: Original, groups: list[PlacementGroup]) -> list[PlacementGroup]:
    """verl reads Ray's private state to put the ranks in order, and a driver on Ray Client has none."""
    import ray

    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    return sorted(groups, key=lambda group: addresses[ray.util.placement_group_table(group)["bundles_to_node_id"][0]])


def _start_or_join(config: DictConfig) -> None:
    import ray
    from omegaconf import OmegaConf
    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    rollout = config.actor_rollout_ref.rollout
    if rollout.get("full_determinism"):
        # verl's runtime environment passes these on to the workers.
        os.environ.update(VERL_FULL_DETERMINISM="1", VLLM_BATCH_INVARIANT="1", PYTHONHASHSEED=str(rollout.seed))
    arguments = [config] if traits.RUNTIME_ENV_TAKES_CONFIG else []
    options = OmegaConf.merge({"runtime_env": get_ppo_ray_runtime_env(*arguments)}, config.ray_kwargs.ray_init)
    plain: Any = OmegaConf.to_container(options, resolve=True)
    with environment.taking_verl_runtime_env():
        ray.init(**plain)


def create_pool(name: str, shape: list[int], cleanup: ExitStack) -> RayResourcePool:
    from verl.single_controller.ray import RayResourcePool

    placement.require_pools([placement.Pool(name, len(shape), shape[0])], cpus_per_gpu=placement.GROUPS_PER_GPU)
    pool = RayResourcePool(shape, name_prefix=name, max_colocate_count=placement.GROUPS_PER_GPU)
    cleanup.callback(lambda: placement.remove_groups(pool.pgs or []))
    return pool


def job_pools(config: DictConfig, mode: Mode) -> list[placement.Pool]:
    """The pools that `run` will make, the trainer's first."""
    from omegaconf import OmegaConf

    name = "global_pool" if mode == "colocated" else "trainer_pool"
    pools = [placement.Pool(name, config.trainer.nnodes, config.trainer.n_gpus_per_node)]
    if mode != "colocated":
        pools += replica_pools("rollout_pool", config.actor_rollout_ref.rollout, config.rollout)
    _, reward = choices.reward_model_section(config)
    if reward.enable and reward.enable_resource_pool:
        if mode == "fully_async":
            pools += replica_pools("rollout_pool_reward", reward.rollout, reward)
        else:
            pools.append(placement.Pool("reward_pool", reward.nnodes, reward.n_gpus_per_node))
    if OmegaConf.select(config, "distillation.enabled"):
        pools.append(placement.Pool("teacher_pool", config.distillation.nnodes, config.distillation.n_gpus_per_node))
    return pools


def replica_pools(prefix: str, rollout: DictConfig, share: DictConfig) -> list[placement.Pool]:
    """A pool for each server with GPUs of its own. `share` has the `nnodes` and `n_gpus_per_node` of them all."""
    size = choices.replica_size(rollout)
    per_node = min(size, share.n_gpus_per_node)
    replicas = share.nnodes * share.n_gpus_per_node // size
    return [placement.Pool(f"{prefix}_{rank}", size // per_node, per_node) for rank in range(replicas)]


def pin(config: DictConfig) -> None:
    """Pin the pools that this process makes from now on, and end the wait for one that finds no room.

    For our own actors, which end with the run.
    """
    _place_pinned.apply(pinning.read_pins(config))
    environment.start_vllm_on_v1.apply()


def limit_waiting() -> ExitStack:
    """For a program's own trainer, which has no pins. Returns the undo."""
    return _place_pinned.apply({})


@patch("verl.single_controller.ray.base:placement_group", only_there=True)
def _place_pinned(
    pins: pinning.Pins, _: Original, bundles: Iterable[pinning.Resources], name: str, **options: object
) -> PlacementGroup:
    """verl has no setting that adds a resource to a pool's bundles, and waits for a pool with no limit."""
    # Another job may have started at the same moment.
    placement.refuse_taken_name(name)
    pool = name.partition(placement.GROUP_MARK)[0]
    if traits.FIRST_REWARD_SERVERS:
        pool = pool.replace("rollout_pool_reward_", "rollout_pool_")
    return pinning.place(pool, pins, bundles, name=name, **options)


def refuse_second_servers(config: DictConfig) -> None:
    """verl gives its servers fixed names, by which the workers find them."""
    import ray

    if (name := f"{config.actor_rollout_ref.rollout.name}_server_0_0") in ray.util.list_named_actors():
        raise ConfigError(
            f"verl can run one set of servers in a Ray namespace, and {name} is still there. Close the Rollout "
            "that started it, and up to verl 0.7.0 its Workers too. Or start this one from another process."
        )


def check_cluster(config: DictConfig, *, gpus: int = 0, new_servers: bool = True) -> None:
    """Join Ray, and refuse a job for which it has no room."""
    connect(config)
    placement.require_pools([placement.Pool("the job", gpus, 1)] if gpus else [])
    if new_servers:
        refuse_second_servers(config)
