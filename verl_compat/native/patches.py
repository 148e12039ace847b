"""Changes to verl's living objects. Each acts on the actors that it is given, and none lasts in the user's process."""

from __future__ import annotations

import importlib
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from verl_compat.native import choices, lora, traits

if TYPE_CHECKING:
    from omegaconf import DictConfig

#: The column that tells agent loops, from verl 0.8.0, whether to sample a row or to decode it greedily.
SAMPLE_COLUMN = "__do_sample__"
_GREEDY = {"temperature": 0, "top_p": 1.0, "top_k": -1}


def send_merged_lora(group: Any, config: DictConfig, *, own_gpus: bool) -> None:
    """Where the rollout cannot get or serve the adapter. It comes before the first sync."""
    if lora.needs_our_merge(config, own_gpus=own_gpus):
        _in_actor_workers(group, partial(_install, "merged_weights"))


def copy_snapshots(group: Any, config: DictConfig) -> None:
    if choices.uses_fsdp(config):
        _in_actor_workers(group, partial(_install, "snapshots"))


def mend_megatron(group: Any, config: DictConfig) -> None:
    """For a new worker group, before its roles build their models."""
    roles = [config.actor_rollout_ref.actor, *([config.critic] if choices.needs_critic(config) else [])]
    if engines := [role.megatron for role in roles if role.strategy == "megatron"]:
        from verl_compat.native import megatron_workers

        mbridge = any(engine.use_mbridge and engine.get("vanilla_mbridge", True) for engine in engines)
        _in_each(group.workers, lambda _: megatron_workers.install(mbridge=mbridge))


@contextmanager
def mending_megatron(config: DictConfig) -> Iterator[None]:
    """For verl's trainers, which start their workers and build the models in one method."""
    from unittest import mock

    from verl.single_controller.ray import RayWorkerGroup

    spawn = RayWorkerGroup.spawn

    def mend_and_spawn(group: Any, prefix_set: Any) -> Any:
        mend_megatron(group, config)
        return spawn(group, prefix_set)

    with mock.patch.object(RayWorkerGroup, "spawn", mend_and_spawn):
        yield


def forget_servers(group: Any) -> None:
    """A worker keeps its first server's address, and believes that the server has the base model of its LoRA."""
    _in_actor_workers(group, _forget_server)


def allow_greedy_rows(agent_loop_workers: Iterable[Any]) -> None:
    if not traits.GREEDY_ROWS:
        _in_each(agent_loop_workers, _read_sample_column)


def separate_requests(client: Any) -> Any:
    """On 0.6 the id that keeps a conversation on one server is also the engine's id of each request."""
    if not traits.SEPARATE_REQUESTS and hasattr(client, "request_id_to_server"):
        client.generate = partial(_generate_under_new_id, client)
    return client


def ask_for_raw_scores(reward_loop_manager: Any) -> None:
    """verl's way to ask is newer than some vLLMs that it allows. Those would answer with probabilities."""
    rollout = reward_loop_manager.reward_model_manager.config.rollout
    if rollout.name == "vllm":
        _in_each(reward_loop_manager.reward_loop_workers, _spell_activation_both_ways)


def stream_from_reward_model(reward_loop_manager: Any) -> None:
    """For a reward model on GPUs of its own, which scores each reply as it ends."""
    model = reward_loop_manager.reward_model_manager
    # verl puts the model to sleep when it has built it, and wakes it only to score a whole batch.
    if model.config.rollout.free_cache_engine:
        model.wake_up()
    _in_each(reward_loop_manager.reward_loop_workers, _add_extra_info)


def _in_each(actors: Iterable[Any], change: Callable[[Any], None]) -> None:
    import ray

    ray.get([actor.__ray_call__.remote(change) for actor in actors])


def _in_actor_workers(group: Any, change: Callable[[Any], None]) -> None:
    _in_each(group.workers, partial(_on_actor_role, change))


def _on_actor_role(change: Callable[[Any], None], process: Any) -> None:
    roles = getattr(process, "worker_dict", None) or getattr(process, "fused_worker_dict", None) or {"": process}
    for worker in roles.values():
        if getattr(worker, "_is_actor", False):
            change(worker)


def _install(module: str, worker: Any) -> None:
    importlib.import_module(f"{__package__}.{module}").install(worker)


def _forget_server(worker: Any) -> None:
    adapter = vars(worker.rollout)
    # vLLM's adapter has the first, and SGLang's the second.
    adapter.update({name: None for name in ("server_handle", "_engine") if name in adapter})
    if hasattr(worker, "base_sync_done") and not getattr(worker, "sends_merged_lora", False):
        worker.base_sync_done = "dummy" not in worker.config.rollout.load_format


def _read_sample_column(worker: Any) -> None:
    run = worker._run_agent_loop

    async def run_agent_loop(sampling_params: dict[str, Any], *args: Any, **row: Any) -> Any:
        greedy = {} if row.pop(SAMPLE_COLUMN, True) else _GREEDY
        return await run({**sampling_params, **greedy}, *args, **row)

    worker._run_agent_loop = run_agent_loop


async def _generate_under_new_id(client: Any, request_id: str, **arguments: Any) -> Any:
    new_id = uuid.uuid4().hex
    client.request_id_to_server[new_id] = client._choose_server(request_id)
    try:
        return await type(client).generate(client, new_id, **arguments)
    finally:
        client.request_id_to_server.pop(new_id, None)


def _spell_activation_both_ways(worker: Any) -> None:
    if Version(metadata.version("vllm")) < Version("0.12"):
        post = worker._post_request
        worker._post_request = lambda payload, *args, **options: post(
            {"activation": False, **payload}, *args, **options
        )


def _add_extra_info(worker: Any) -> None:
    """Agent loops read these extra fields, and a model's bare score has none."""
    score = worker.compute_score_disrm

    async def compute_score_disrm(*args: Any, **options: Any) -> dict[str, Any]:
        return {"reward_extra_info": {}, **await score(*args, **options)}

    worker.compute_score_disrm = compute_score_disrm
