"""The keys that each mode needs, and the settings that it cannot honour."""

import importlib.util
import warnings
from copy import deepcopy
from typing import Any, get_args

from omegaconf import DictConfig, OmegaConf

import verl_compat
from verl_compat.agent_loop.registry import LOOPS
from verl_compat.config import build, refuse_losses
from verl_compat.errors import ConfigError, UnavailableError, VerlCompatWarning
from verl_compat.native import settings as mends, traits
from verl_compat.native.settings import put as put
from verl_compat.rollout.layout import replica_size
from verl_compat.rollout import reward
from verl_compat.trainer import engines
from verl_compat.trainer.base import Mode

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
    if mode == "fully_async":
        _require_fully_async()
    config = deepcopy(config) if mode == "colocated" else _with_engine_workers(config)
    OmegaConf.set_readonly(config, False)
    if (steps := config.trainer.total_training_steps) is not None:
        _count("trainer.total_training_steps", steps)
    {"colocated": _colocated, "separate": _separate, "fully_async": _fully_async}[mode](config)
    _check_remax(config)
    reward.require_router(config)
    refuse_losses(config)
    OmegaConf.resolve(config)
    mends.mend(config, verls_loop=mode != "fully_async")
    return config


def use_servers(config: DictConfig) -> None:
    """Sample through agent loops, which read each row's messages. From 0.7.0 there is no other way."""
    put(config, f"{ROLLOUT}.mode", "async")
    put(config, "data.return_raw_chat", True)


def engine_key() -> str:
    # Older releases' RolloutConfig refuses keys that it does not know.
    return f"{ROLLOUT}.checkpoint_engine" if engines.verl_has_engines() else "checkpoint_engine"


def engine_module(config: DictConfig) -> str | None:
    """The module whose import registers the job's checkpoint engine, if it needs one."""
    for node in (engine_key(), "checkpoint_engine"):
        if module := OmegaConf.select(config, f"{node}.custom_backend_module"):
            return module
    shipped = engines.SHIPPED.get(OmegaConf.select(config, f"{engine_key()}.backend"))
    return shipped and shipped.partition(":")[0]


def _colocated(config: DictConfig) -> None:
    if not config.actor_rollout_ref.hybrid_engine:
        _warn("actor_rollout_ref.hybrid_engine=false is not used in colocated mode. Pass another mode to run.")
        put(config, "actor_rollout_ref.hybrid_engine", True)
    if config.trainer.get("use_v1") and (v1_mode := config.trainer.v1.trainer_mode) != "sync":
        raise ConfigError(
            f"trainer.v1.trainer_mode={v1_mode} has no counterpart on other releases, and hooks cannot "
            "follow it. Leave it at sync, and choose mode='separate' or mode='fully_async' in run."
        )
    if config.trainer.get("use_v1") and config.algorithm.adv_estimator == "remax":
        # Only the earlier trainer generates the baseline.
        put(config, "trainer.use_v1", False)
    if config.actor_rollout_ref.rollout.mode == "async" or _needs_servers(config):
        use_servers(config)
    if config.trainer.get("use_v1") and importlib.util.find_spec("transfer_queue") is None:
        raise UnavailableError(
            f"The default trainer of verl {verl_compat.detect().version} needs TransferQueue. "
            "Run `pip install TransferQueue`, or set trainer.use_v1=false."
        )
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
    if verl_compat.need_reward_model(config) and not engines.verl_has_engines():
        raise ConfigError(
            f"Separate mode cannot use a reward model on verl {verl_compat.detect().version}. "
            "Use colocated mode, or verl 0.7.1 or later."
        )
    # verl's constructor insists on this, also for its separate trainer.
    put(config, "actor_rollout_ref.hybrid_engine", True)
    _own_rollout_gpus(config)


def _check_remax(config: DictConfig) -> None:
    remax = config.algorithm.adv_estimator == "remax"
    if remax and traits.PUSHES_WEIGHTS and not traits.GREEDY_ROWS and verl_compat.need_reward_model(config):
        raise ConfigError(
            f"With a reward model, ReMax on verl {verl_compat.detect().version} would take the baseline's score "
            "for every reply's. Score with a function, or move to verl 0.8.0 or later."
        )


def _require_fully_async() -> None:
    if not verl_compat.has("fully_async"):
        raise UnavailableError(
            f"mode='fully_async' needs verl's fully async trainer, which this verl "
            f"{verl_compat.detect().version} does not contain. It is in the wheels from 0.8.0 and in a 0.7.1 "
            "checkout. Install one of those, or use mode='separate'."
        )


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
        _warn(
            f"A step takes {required * mini_batch} prompts (async_training.require_batches x "
            f"ppo_mini_batch_size), not data.train_batch_size={batch}."
        )
    steps, prompts = config.trainer.total_training_steps, config.rollout.total_rollout_steps
    if steps and prompts is not None and prompts < steps * required * mini_batch:
        _warn(
            f"rollout.total_rollout_steps={prompts} prompts end the run before "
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
        put(config, key, engines.DEFAULT_BACKEND)
    if "custom_backend_module" in (rollout.get("checkpoint_engine") or {}):
        put(config, f"{engine_key()}.custom_backend_module", engine_module(config))
    mends.mend_for_syncs_across_gpus(config)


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
    """A copy. On 0.7.1 the default workers have no checkpoint engine, and the others read other keys."""
    workers = config.trainer.get("use_legacy_worker_impl", "disable")
    if workers == "disable" or not engines.verl_has_engines():
        return deepcopy(config)
    if workers == "enable":
        raise ConfigError(
            f"On verl {verl_compat.detect().version} only engine workers can reach a rollout on other GPUs. "
            "Set trainer.use_legacy_worker_impl=disable."
        )
    switch = ["trainer.use_legacy_worker_impl=disable"]
    return build(config, switch, source=verl_compat.detect().release, strict=True).config


def _count(key: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ConfigError(f"{key} is {value!r}. Set it to a whole number above 0.")
    return value


def _warn(message: str) -> None:
    warnings.warn(message, VerlCompatWarning, stacklevel=5)
