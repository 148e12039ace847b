"""The keys that each mode needs, and the settings that it cannot honour."""

import warnings
from copy import deepcopy
from typing import Any, get_args

from omegaconf import DictConfig, OmegaConf

from verl_compat.agent_loop.registry import LOOPS
from verl_compat.config.building import rebuild
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed import choices
from verl_compat.installed.choices import Mode, put, replica_size
from verl_compat.job_config import engines, loops, settling
from verl_compat.job_config.engines import use_servers
from verl_compat.reward import checks
from verl_compat.weight_sync import engines as weight_sync_engines
from verl_compat.weight_sync.engines import engine_key, engine_module

ROLLOUT = "actor_rollout_ref.rollout"
_ASYNC_DEFAULTS = {
    "async_training.staleness_threshold": 0.1,
    # verl's own file has 4. A job that was not written for this mode syncs after every step, as elsewhere.
    "async_training.trigger_parameter_sync_step": 1,
    "async_training.partial_rollout": True,
    "async_training.use_trainer_do_validate": False,
    "rollout.total_rollout_steps": None,
}


def for_mode(config: DictConfig, mode: Mode) -> DictConfig:
    """A resolved copy of the config with the mode's keys set."""
    if mode not in get_args(Mode):
        raise ConfigError(f"There is no mode {mode!r}. Choose one of {', '.join(get_args(Mode))}.")
    if not isinstance(config, DictConfig) or OmegaConf.select(config, f"{ROLLOUT}.name") is None:
        raise ConfigError(
            f"run takes the installed verl's complete config, with {ROLLOUT}.name set. "
            "Make one with verl_compat.config.build(settings).config."
        )
    loops.require(mode)
    config = deepcopy(config) if mode == "colocated" else _with_engine_workers(config)
    OmegaConf.set_readonly(config, False)
    if (steps := config.trainer.total_training_steps) is not None:
        _count("trainer.total_training_steps", steps)
    {"colocated": _colocated, "separate": _separate, "fully_async": _fully_async}[mode](config)
    loops.choose(config, mode)
    checks.require_router(config)
    settling.settle(config, verl_loop=mode != "fully_async", resumes=True)
    return config


def _colocated(config: DictConfig) -> None:
    if not config.actor_rollout_ref.hybrid_engine:
        _warn("actor_rollout_ref.hybrid_engine=false is not used in colocated mode. Pass another mode to run.")
        put(config, "actor_rollout_ref.hybrid_engine", True)
    if config.actor_rollout_ref.rollout.mode == "async" or _needs_servers(config):
        use_servers(config)
    # Colocated workers hand their weights straight to the rollout; any other engine would wait for ever.
    if OmegaConf.select(config, key := f"{engine_key()}.backend", default="naive") != "naive":
        _warn(f"{key} is not used in colocated mode. Choose mode='separate' to use it.")
        put(config, key, "naive")


def _needs_servers(config: DictConfig) -> bool:
    """The default rollout of 0.6 has no servers. It ignores agent loops, and only two engines have it."""
    rollout = config.actor_rollout_ref.rollout
    return bool(
        LOOPS
        or rollout.name not in ("vllm", "sglang", "hf")
        or rollout.agent.agent_loop_config_path
        or rollout.agent.get("default_agent_loop", "single_turn_agent") != "single_turn_agent"
        or (rollout.multi_turn.enable and rollout.name != "sglang")
    )


def _separate(config: DictConfig) -> None:
    if OmegaConf.select(config, "distillation.enabled"):
        raise ConfigError("verl's separate trainer starts no teacher. Distil in colocated mode.")
    # verl's constructor insists on this, also for its separate trainer.
    put(config, "actor_rollout_ref.hybrid_engine", True)
    _own_rollout_gpus(config)


def _fully_async(config: DictConfig) -> None:
    if config.algorithm.adv_estimator == "remax":
        raise ConfigError("verl's fully async trainer generates no greedy baseline for ReMax. Use mode='separate'.")
    put(config, "actor_rollout_ref.hybrid_engine", False)
    for key, value in _ASYNC_DEFAULTS.items():
        put(config, key, OmegaConf.select(config, key, default=value))
    _own_rollout_gpus(config)

    batch, mini_batch = config.data.train_batch_size, config.actor_rollout_ref.actor.ppo_mini_batch_size
    if (required := OmegaConf.select(config, "async_training.require_batches")) is None:
        required, rest = divmod(batch or mini_batch, mini_batch)
        if rest:
            raise ConfigError(
                f"A fully async step takes whole mini-batches, but data.train_batch_size ({batch}) is no "
                f"multiple of actor_rollout_ref.actor.ppo_mini_batch_size ({mini_batch})."
            )
        put(config, "async_training.require_batches", required)
    elif batch not in (0, required * mini_batch):
        raise ConfigError(
            f"data.train_batch_size is {batch}, but async_training.require_batches={required} makes a step "
            f"{required * mini_batch} prompts. Set async_training.require_batches=null to keep the first, or "
            "data.train_batch_size=0 to keep the second."
        )
    steps, prompts = config.trainer.total_training_steps, config.rollout.total_rollout_steps
    if steps and prompts is not None and prompts < steps * required * mini_batch:
        raise ConfigError(
            f"rollout.total_rollout_steps={prompts} prompts would end the run before "
            f"trainer.total_training_steps={steps}. Set it to null to lift that limit."
        )
    put(config, "data.train_batch_size", 0)
    put(config, "data.gen_batch_size", 1)
    put(config, f"{ROLLOUT}.calculate_log_probs", True)


def _own_rollout_gpus(config: DictConfig) -> None:
    rollout = config.actor_rollout_ref.rollout
    _rollout_layout(config)
    use_servers(config)
    if OmegaConf.select(config, key := f"{engine_key()}.backend") in (None, "naive"):
        put(config, key, weight_sync_engines.DEFAULT_BACKEND)
    if "custom_backend_module" in (rollout.get("checkpoint_engine") or {}):
        put(config, f"{engine_key()}.custom_backend_module", engine_module(config))
    engines.fix_for_syncs_across_gpus(config)


def _rollout_layout(config: DictConfig) -> None:
    rollout = config.actor_rollout_ref.rollout
    # rollout.nnodes is 0 until a user asks for GPUs there.
    default = rollout if rollout.get("nnodes") else config.trainer
    hybrid_only = OmegaConf.select(config, "async_training.use_dynamic_resource_scheduling")
    for name in ("nnodes", "n_gpus_per_node"):
        value = OmegaConf.select(config, f"rollout.{name}", default=default[name])
        put(config, f"rollout.{name}", value if hybrid_only else _count(f"rollout.{name}", value))
        if name in rollout:
            put(config, f"{ROLLOUT}.{name}", value)
    gpus, size = config.rollout.nnodes * config.rollout.n_gpus_per_node, replica_size(rollout)
    if gpus % size:
        raise ConfigError(
            f"The rollout has {gpus} GPUs (rollout.nnodes x rollout.n_gpus_per_node), which is no multiple of "
            f"the {size} that one replica takes (its tensor, data and pipeline parallel sizes)."
        )


def _with_engine_workers(config: DictConfig) -> DictConfig:
    """A copy. Engine workers read other keys than legacy ones."""
    if not choices.must_switch_workers(config):
        return deepcopy(config)
    return rebuild(config, [f"{choices.WORKER_CHOICE}=disable"])


def _count(key: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ConfigError(f"{key} is {value!r}. Set it to a whole number above 0.")
    return value


def _warn(message: str) -> None:
    warnings.warn(message, VerlCompatWarning, stacklevel=5)
