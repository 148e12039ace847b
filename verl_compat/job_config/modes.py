"""Settles a config for `run`: the keys that each mode needs, which of verl's loops runs it, and what they cannot do."""

import warnings
from copy import deepcopy
from importlib.util import find_spec
from typing import get_args

from omegaconf import DictConfig, OmegaConf

from verl_compat.agent_loop.registry import LOOPS
from verl_compat.config.building import rebuild
from verl_compat.errors import ConfigError, UnavailableError, VerlCompatWarning
from verl_compat.installed import choices, lookup, traits
from verl_compat.installed.choices import Mode, put, replica_size
from verl_compat.installed.detection import detect
from verl_compat.job_config import algorithm, engines, settling
from verl_compat.job_config.algorithm import ESTIMATOR, SUM_PI_SQUARED, TOKEN_BASELINES, Given
from verl_compat.job_config.engines import ROLLOUT, use_servers
from verl_compat.reward import checks
from verl_compat.weight_sync.engines import DEFAULT_BACKEND, engine_key, engine_module, names_backend

_ASYNC_DEFAULTS = {
    "async_training.staleness_threshold": 0.1,
    # verl's own file has 4. A job that was not written for this mode syncs after every step, as elsewhere.
    "async_training.trigger_parameter_sync_step": 1,
    "async_training.partial_rollout": True,
    "async_training.use_trainer_do_validate": False,
    "rollout.total_rollout_steps": None,
}
#: What only RayPPOTrainer honours: a key, and its values, or None for any that is set.
_NOT_IN_V1 = (
    # v1 generates no greedy baseline.
    (ESTIMATOR, ("remax",)),
    # It gives the estimator neither the entries of the reward's dict nor the actor's sums.
    (ESTIMATOR, ("gdpo", *TOKEN_BASELINES)),
    (SUM_PI_SQUARED, None),
    # It writes the advantages of the resampled responses to the responses that had those places.
    ("algorithm.use_pf_ppo", None),
    # It always builds verl's own class.
    (f"{ROLLOUT}.checkpoint_manager_class", None),
)


def for_mode(config: DictConfig, mode: Mode, given: Given | None = None) -> DictConfig:
    """A settled copy of the config."""
    if mode not in get_args(Mode):
        raise ConfigError(f"There is no mode {mode!r}. Choose one of {', '.join(get_args(Mode))}.")
    if not isinstance(config, DictConfig) or OmegaConf.select(config, f"{ROLLOUT}.name") is None:
        raise ConfigError(
            f"run takes the installed verl's complete config, with {ROLLOUT}.name set. "
            "Make one with verl_compat.config.build(settings).config."
        )
    _require_loop(mode)
    config = deepcopy(config) if mode == "colocated" else _with_engine_workers(config)
    OmegaConf.set_readonly(config, False)
    if (steps := config.trainer.total_training_steps) is not None:
        _count("trainer.total_training_steps", steps)
    {"colocated": _colocated, "separate": _separate, "fully_async": _fully_async}[mode](config)
    given = given or Given()
    if given.needs_early_scores(config) and not choices.uses_servers(config):
        use_servers(config)
    _choose_loop(config, mode)
    checks.require_router(config)
    settling.settle(config, verl_loop=mode != "fully_async", resumes=True)
    algorithm.prepare(config, mode, given)
    return config


def switch_to_servers(config: DictConfig) -> None:
    """For a settled job on 0.6 whose rows name agent loops. Only the job's actor reads the data, and finds that out."""
    use_servers(config)
    engines.adjust(config, verl_loop=True)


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
    if not names_backend(config):
        put(config, f"{engine_key()}.backend", DEFAULT_BACKEND)
    if "custom_backend_module" in (rollout.get("checkpoint_engine") or {}):
        put(config, f"{engine_key()}.custom_backend_module", engine_module(config))
    engines.adjust_for_own_gpus(config)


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


def _require_loop(mode: Mode) -> None:
    if mode == "fully_async" and not traits.ASYNC_TRAINER:
        raise UnavailableError(
            f"mode='fully_async' needs verl's fully async trainer, which this verl {detect().version} does not "
            f"contain. It is in the wheels from {lookup.releases_of(traits.ASYNC_TRAINER.probe)}, and in a 0.7.1 "
            "checkout. Install one of those, or use another mode."
        )
    if mode == "separate":
        lookup.find_stable("SeparateRayPPOTrainer")


def _choose_loop(config: DictConfig, mode: Mode) -> None:
    """Set the keys that choose the loop, and refuse what it cannot do."""
    remax, reward_model = config.algorithm.adv_estimator == "remax", choices.needs_reward_model(config)
    if mode == "colocated":
        _choose_colocated_loop(config)
    if mode == "separate" and reward_model and not traits.PUSHES_WEIGHTS:
        raise ConfigError(
            f"Separate mode cannot use a reward model on verl {detect().version}. "
            "Use colocated mode, or verl 0.7.1 or later."
        )
    if remax and reward_model and traits.PUSHES_WEIGHTS and not traits.GREEDY_ROWS:
        raise ConfigError(
            f"With a reward model, ReMax on verl {detect().version} would take the baseline's score "
            "for every response's. Score with a function, or move to verl 0.8.0 or later."
        )


def _not_in_v1(config: DictConfig) -> str | None:
    for key, values in _NOT_IN_V1:
        if (value := OmegaConf.select(config, key)) and (values is None or value in values):
            return f"{key}={value}"
    return None


def _choose_colocated_loop(config: DictConfig) -> None:
    if choices.uses_v1(config) and (v1_mode := config.trainer.v1.trainer_mode) != "sync":
        raise ConfigError(
            f"trainer.v1.trainer_mode={v1_mode} does not exist on other releases, and hooks cannot "
            "follow it. Leave it at sync, and choose mode='separate' or mode='fully_async' in run."
        )
    if (setting := _not_in_v1(config)) and choices.uses_v1(config):
        put(config, "trainer.use_v1", False)
    if not choices.uses_v1(config) and not traits.RAY_TRAINER:
        raise UnavailableError(
            f"{setting or 'trainer.use_v1=false'} needs RayPPOTrainer, which "
            f"verl {detect().version} no longer has. It is in {lookup.releases_of(traits.RAY_TRAINER.probe)}."
        )
    if choices.uses_v1(config) and find_spec("transfer_queue") is None:
        raise UnavailableError(
            f"The default trainer of verl {detect().version} needs TransferQueue. "
            "Run `pip install TransferQueue`, or set trainer.use_v1=false."
        )


def _with_engine_workers(config: DictConfig) -> DictConfig:
    """A copy. Engine workers read other keys than legacy ones."""
    if not choices.must_switch_workers(config):
        return deepcopy(config)
    return rebuild(config, [f"{choices.WORKER_CHOICE}=disable"])


def _count(key: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ConfigError(f"{key} is {value!r}. Set it to a whole number above 0.")
    return value


def _warn(message: str) -> None:
    warnings.warn(message, VerlCompatWarning, stacklevel=5)
