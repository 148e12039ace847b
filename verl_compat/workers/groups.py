"""Starts verl's worker groups, and patches them before their first use."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import environment, placement, shipping
from verl_compat.installed import choices
from verl_compat.installed.patching import patch
from verl_compat.weight_sync import experts, lora
from verl_compat.workers import patches, vision

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool

    from verl_compat.installed.protocols import VerlTrainer, WorkerGroup


def group_options(config: DictConfig) -> dict[str, object]:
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


def start_group(
    config: DictConfig, pool: RayResourcePool, roles: dict[str, RayClassWithInitArgs], cleanup: ExitStack
) -> dict[str, WorkerGroup]:
    """Start one process on each GPU of `pool`, shared by all `roles`. Returns a worker group for each role."""
    from verl.single_controller.ray import RayWorkerGroup, create_colocated_worker_cls

    group = RayWorkerGroup(pool, create_colocated_worker_cls(roles), **group_options(config))
    cleanup.callback(placement.kill, group.workers)
    before_models(group, config)
    return group.spawn(prefix_set=roles.keys())


def before_models(group: WorkerGroup, config: DictConfig) -> None:
    """For a new worker group, before its roles build their models. A second call does nothing."""
    if vars(group).get("_verl_compat_prepared"):
        return
    vars(group)["_verl_compat_prepared"] = True
    roles = [config.actor_rollout_ref.actor, *([config.critic] if choices.needs_critic(config) else [])]
    if engines := [role.megatron for role in roles if role.strategy == "megatron"]:
        mbridge = any(engine.use_mbridge and engine.get("vanilla_mbridge", True) for engine in engines)
        shipping.run_in(group.workers, patches.prepare_megatron, mbridge=mbridge)
    if any(role.strategy in choices.FSDP for role in roles):
        freeze = bool(config.actor_rollout_ref.actor.get("freeze_vision_tower"))
        shipping.run_in(group.workers, _prepare_fsdp, engine=choices.uses_engine(config), freeze=freeze)


def _prepare_fsdp(_process: object, *, engine: bool, freeze: bool) -> None:
    experts.prepare(engine=engine)
    if engine:
        vision.prepare(freeze=freeze)
        patches.sync_each_micro_batch.apply()


@patch("verl.single_controller.ray.base:RayWorkerGroup.spawn")
def _prepare_then_spawn(config: DictConfig, spawn: Any, *args: object, **options: object) -> object:
    """verl's trainers start their workers and build the models in one method, and Megatron needs patches in between."""
    before_models(spawn.__self__, config)
    return spawn(*args, **options)


def send_merged_lora(group: WorkerGroup, config: DictConfig, *, own_gpus: bool) -> None:
    """Where the rollout cannot get or serve the adapter. It comes before the first sync."""
    if lora.needs_our_merge(config, own_gpus=own_gpus):
        shipping.run_in(group, "verl_compat.weight_sync.merged_weights:install", role="actor")


def start_workers(trainer: VerlTrainer | None, config: DictConfig) -> ExitStack:
    """For a trainer that is about to start its workers. Its groups get our patches until the result is closed."""
    from verl_compat.checkpoints import place_in_data

    if trainer is not None:
        place_in_data.check_before_workers(trainer)
    environment.start_vllm_on_v1.apply()
    return _prepare_then_spawn.apply(config)
