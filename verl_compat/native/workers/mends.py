"""Changes to the training workers that `run`, `Workers` and `Rollout` all make."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.native import actors, choices, lora
from verl_compat.native.patching import patch
from verl_compat.native.workers import megatron

if TYPE_CHECKING:
    from omegaconf import DictConfig


def before_models(group: Any, config: DictConfig) -> None:
    """For a new worker group, before its roles build their models. A second call does nothing."""
    if vars(group).get("_verl_compat_fixed"):
        return
    group._verl_compat_fixed = True
    roles = [config.actor_rollout_ref.actor, *([config.critic] if choices.needs_critic(config) else [])]
    if engines := [role.megatron for role in roles if role.strategy == "megatron"]:
        mbridge = any(engine.use_mbridge and engine.get("vanilla_mbridge", True) for engine in engines)
        actors.in_each(group.workers, lambda _: megatron.install(mbridge=mbridge))


@patch("verl.single_controller.ray.base:RayWorkerGroup.spawn")
def _fix_then_spawn(config: DictConfig, spawn: Any, *args: Any, **options: Any) -> Any:
    """verl's trainers start their workers and build the models in one method, and `before_models` must come between."""
    before_models(spawn.__self__, config)
    return spawn(*args, **options)


def mending_new_groups(config: DictConfig) -> ExitStack:
    return _fix_then_spawn.apply(config)


def send_merged_lora(group: Any, config: DictConfig, *, own_gpus: bool) -> None:
    """Where the rollout cannot get or serve the adapter. It comes before the first sync."""
    if lora.needs_our_merge(config, own_gpus=own_gpus):
        actors.in_actor_workers(group, actors.installer("workers.merged_weights"))


def copy_snapshots(group: Any, config: DictConfig) -> None:
    if choices.uses_fsdp(config):
        actors.in_actor_workers(group, actors.installer("workers.snapshots"))


def forget_servers(group: Any) -> None:
    """A worker keeps its first server's address, and believes that the server has the base model of its LoRA."""
    actors.in_actor_workers(group, _forget_server)


def _forget_server(worker: Any) -> None:
    adapter = vars(worker.rollout)
    # vLLM's adapter has the first, and SGLang's the second.
    adapter.update({name: None for name in ("server_handle", "_engine") if name in adapter})
    if hasattr(worker, "base_sync_done") and not getattr(worker, "sends_merged_lora", False):
        worker.base_sync_done = "dummy" not in worker.config.rollout.load_format
