"""Starts verl's worker groups, and patches them before their first use."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import placement, shipping
from verl_compat.installed import choices
from verl_compat.installed.patching import patch
from verl_compat.weight_sync import lora
from verl_compat.workers import megatron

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
    before_models(group, config)
    return group.spawn(prefix_set=roles.keys())


def before_models(group: Any, config: DictConfig) -> None:
    """For a new worker group, before its roles build their models. A second call does nothing."""
    if vars(group).get("_verl_compat_fixed"):
        return
    group._verl_compat_fixed = True
    roles = [config.actor_rollout_ref.actor, *([config.critic] if choices.needs_critic(config) else [])]
    if engines := [role.megatron for role in roles if role.strategy == "megatron"]:
        mbridge = any(engine.use_mbridge and engine.get("vanilla_mbridge", True) for engine in engines)
        shipping.in_each(group.workers, lambda _: megatron.install(mbridge=mbridge))


@patch("verl.single_controller.ray.base:RayWorkerGroup.spawn")
def _fix_then_spawn(config: DictConfig, spawn: Any, *args: Any, **options: Any) -> Any:
    """verl's trainers start their workers and build the models in one method, and `before_models` must come between."""
    before_models(spawn.__self__, config)
    return spawn(*args, **options)


def fixing_new_groups(config: DictConfig) -> ExitStack:
    return _fix_then_spawn.apply(config)


def send_merged_lora(group: Any, config: DictConfig, *, own_gpus: bool) -> None:
    """Where the rollout cannot get or serve the adapter. It comes before the first sync."""
    if lora.needs_our_merge(config, own_gpus=own_gpus):
        shipping.in_actor_workers(group, shipping.installer("weight_sync.merged_weights"))


def copy_snapshots(group: Any, config: DictConfig) -> None:
    if choices.uses_fsdp(config):
        shipping.in_actor_workers(group, shipping.installer("workers.snapshots"))


def forget_servers(group: Any) -> None:
    """A worker keeps its first server's address, and believes that the server has the base model of its LoRA."""
    shipping.in_actor_workers(group, _forget_server)


def _forget_server(worker: Any) -> None:
    adapter = vars(worker.rollout)
    # vLLM's adapter has the first, and SGLang's the second.
    adapter.update({name: None for name in ("server_handle", "_engine") if name in adapter})
    if hasattr(worker, "base_sync_done") and not getattr(worker, "sends_merged_lora", False):
        worker.base_sync_done = "dummy" not in worker.config.rollout.load_format


def start_workers(trainer: Any, config: DictConfig) -> ExitStack:
    """For a trainer that is about to start its workers. Its groups get our fixes until the result is closed."""
    from verl_compat.checkpoints import place_in_data

    place_in_data.check_before_workers(trainer)
    return fixing_new_groups(config)
