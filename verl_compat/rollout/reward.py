"""Arranges that every generated batch comes with `rm_scores`, from a function or from a reward model."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from verl_compat import probes
from verl_compat.detection import detect
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.names.roles import reward_model_section
from verl_compat.native import patches
from verl_compat.rollout.parts import own_replicas
from verl_compat.workers import batches, legacy, placement

if TYPE_CHECKING:
    from omegaconf import DictConfig

_ROUTER = "verl.experimental.reward_loop.router.naive_router"
LOOP_MANAGER_LOOKUPS = (
    "verl.experimental.reward_loop.reward_manager:get_reward_manager_cls",
    "verl.experimental.reward.reward_loop:get_reward_loop_manager_cls",
)


@dataclass(frozen=True)
class Reward:
    # verl's reward workers, if they are to score each reply as it ends.
    streaming_workers: list[Any] | None = None
    # For scoring a batch after generation.
    score: Callable[[Any], Any] | None = None
    # Whether `score` needs the memory that the rollout holds while it is awake.
    shares_gpus: bool = False


def check(config: DictConfig, *, has_pool: bool) -> int:
    """Refuse what cannot work. Returns the number of GPUs that the reward model takes for itself."""
    name, model = reward_model_section(config)
    own_gpus = sum(placement.pool_shape(model, name)) if model.enable_resource_pool else 0
    if not model.enable:
        _check_manager(config)
        return 0
    if not own_gpus and not has_pool:
        raise ConfigError(
            "The reward model is to share the trainer's GPUs, and this rollout was given no resource pool. "
            f"Pass Workers with a pool, or set {name}.enable_resource_pool=true with its nnodes and n_gpus_per_node."
        )
    if _is_worker(config) and config.custom_reward_function.path:
        raise ConfigError(
            f"With a reward model, verl {detect().version} scores rollouts without custom_reward_function. "
            "Unset one of the two, or move to verl 0.8.0 or later, where the function can ask the model."
        )
    require_router(config)
    return own_gpus


def require_router(config: DictConfig) -> None:
    name, model = reward_model_section(config)
    if model.enable and not _is_worker(config) and not probes.exists(_ROUTER):
        on_workers = "set reward_model.use_reward_loop=false, " if name == "reward_model" else ""
        raise UnavailableError(
            f"A reward model needs verl.experimental.reward_loop.router, which the verl {detect().version} wheel "
            f"leaves out. To use one, {on_workers}install verl from its git tag, or move to 0.8.0 or later."
        )


def keep_from_agent_loops(config: DictConfig) -> None:
    """Once a reward worker has its pool. From 0.6.1 the agent loop manager would start the model a second time."""
    model = reward_model_section(config)[1]
    # On 0.6 a `rollout` section is the user's own, and asks for those servers.
    if model.enable and _is_worker(config) and ("rollout" not in model or "use_reward_loop" in model):
        model.enable_resource_pool = False


def start(config: DictConfig, trainer_pool: Any, cleanup: ExitStack) -> Reward:
    name, model = reward_model_section(config)
    shares_gpus = model.enable and not model.enable_resource_pool
    pool = None
    if shares_gpus:
        pool = trainer_pool
        model.nnodes, model.n_gpus_per_node = len(pool.store), pool.store[0]
    elif model.enable:
        pool = placement.create_pool("reward_pool", placement.pool_shape(model, name), cleanup)

    if model.enable and _is_worker(config):
        return Reward(score=_start_worker(config, pool, cleanup), shares_gpus=shares_gpus)
    if name == "reward_model" and not model.enable:
        # Up to 0.7.0 the agent loop workers start their own scorers, unless 0.7.0 is told not to.
        return Reward() if model.get("use_reward_loop", True) else Reward(score=_in_this_process(config))

    from verl.experimental.reward_loop import RewardLoopManager

    manager = RewardLoopManager(config=config, rm_resource_pool=pool)
    scorers = manager.reward_loop_workers
    if model.enable:
        own_replicas(manager.reward_model_manager.rollout_replicas, cleanup)
    cleanup.callback(placement.kill, scorers)
    if not model.enable:
        return Reward(streaming_workers=scorers)
    patches.ask_for_raw_scores(manager)
    if shares_gpus or name == "reward_model":
        return Reward(score=partial(batches.evenly, manager.compute_rm_score, len(scorers)), shares_gpus=shares_gpus)
    patches.stream_from_reward_model(manager)
    return Reward(streaming_workers=scorers)


def _check_manager(config: DictConfig) -> None:
    """From 0.6.1 agent loops look reward managers up in a second registry, and would fail at the first batch."""
    if "reward" in config:
        name, source = config.reward.reward_manager.name, config.reward.reward_manager.source
    else:
        name, source = config.reward_model.reward_manager, config.reward_model.get("reward_loop_source", "register")
        if not config.reward_model.get("use_reward_loop", True):
            return
    lookup = next(filter(probes.exists, LOOP_MANAGER_LOOKUPS), None)
    if lookup is None or source != "register":
        return
    from verl.workers.reward_manager.registry import REWARD_MANAGER_REGISTRY

    try:
        pkgutil.resolve_name(lookup)(name)
    except ValueError:
        # A name in neither may yet be registered in the workers.
        if name in REWARD_MANAGER_REGISTRY:
            raise ConfigError(
                f"The agent loops of verl {detect().version} cannot use the reward manager {name}, which scores whole "
                f"batches. Port it to RewardManagerBase.run_single and register it in {lookup.partition(':')[0]}."
            ) from None


def _is_worker(config: DictConfig) -> bool:
    """Whether the model runs in a training worker, and not behind an inference server."""
    return "reward" not in config and not config.reward_model.get("use_reward_loop", False)


def _start_worker(config: DictConfig, pool: Any, cleanup: ExitStack) -> Callable[[Any], Any]:
    from verl.single_controller.ray import RayClassWithInitArgs

    worker = legacy.worker_class("RewardModelWorker", config.reward_model.strategy)
    roles = {"rm": RayClassWithInitArgs(worker, config=config.reward_model)}
    group = placement.start_group(config, pool, roles, cleanup)["rm"]
    group.init_model()
    return partial(batches.evenly, group.compute_rm_score, group.world_size)


def _in_this_process(config: DictConfig) -> Callable[[Any], Any]:
    from verl import DataProto
    from verl.trainer.ppo.reward import compute_reward, load_reward_manager
    from verl.utils import hf_tokenizer
    from verl.utils.fs import copy_to_local

    path = copy_to_local(config.actor_rollout_ref.model.path)
    tokenizer = hf_tokenizer(path, trust_remote_code=config.data.trust_remote_code)
    manager = load_reward_manager(config, tokenizer, num_examine=0, **config.reward_model.get("reward_kwargs", {}))

    def score(batch: Any) -> Any:
        scores, extra = compute_reward(batch, manager)
        return DataProto.from_dict({"rm_scores": scores}, dict(extra))

    return score
