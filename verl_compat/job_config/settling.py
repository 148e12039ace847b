"""The one function that settles a config, and the settled copies that `Workers` and `Rollout` take."""

from __future__ import annotations

import copy
import os

from omegaconf import DictConfig, OmegaConf

from verl_compat.checkpoints import output_folder
from verl_compat.cluster.placement import pool_shape
from verl_compat.errors import ConfigError
from verl_compat.installed.choices import PARALLEL_SIZES, needs_critic, needs_reference_policy, replica_size
from verl_compat.installed.detection import detect
from verl_compat.installed.source import ALLOW_LOSS, KEPT, OWN_KEYS
from verl_compat.job_config import engines, kept, like
from verl_compat.job_config.engines import ROLLOUT

# Megatron's scheduler insists on a length, even when the rate is constant.
ENDLESS = 2**31


def settle(config: DictConfig, *, verl_loop: bool = False, resumes: bool = False) -> None:
    """Refuse what the installed verl would ignore, and set what it needs. This changes `config` in place.

    `verl_loop` says that verl's colocated or separate trainer drives the workers. `resumes` says that the job
    follows `trainer.resume_mode`, which `Workers` does not.
    """
    from verl_compat.config import refuse_losses
    from verl_compat.config.tree import flatten, nest

    # A kept verl reads its config as it always did, and its project may read keys that verl does not.
    if not os.environ.get(ALLOW_LOSS) and KEPT not in os.environ:
        own = os.environ.get(OWN_KEYS, "").split()
        refuse_losses(nest({k: v for k, v in flatten(config).items() if k not in own}) if own else config)
    OmegaConf.resolve(config)
    output_folder.settle(config)
    like.prepare(config, resumes=resumes)
    kept.adjust(config)
    engines.adjust(config, verl_loop=verl_loop)


def checked_copy(config: DictConfig, *, rollout: bool = True, resumes: bool = False) -> DictConfig:
    """A resolved copy of `config`, once it is known that Workers and Rollout would honour it."""
    if not OmegaConf.is_dict(config) or "actor_rollout_ref" not in config:
        raise ConfigError(
            f"Expected verl's complete config, got {type(config).__name__}. Pass verl_compat.config.build(...).config."
        )
    if rollout:
        check_servers(config)
    for key in ("distillation.enabled", "ray_pg_extra_resources"):
        if OmegaConf.select(config, key):
            raise ConfigError(f"Workers and Rollout would ignore {key}. Unset it, or train with verl_compat.run.")
    config = copy.deepcopy(config)
    OmegaConf.set_readonly(config, False)
    settle(config, resumes=resumes)
    return config


def check_servers(config: DictConfig) -> None:
    section = config.actor_rollout_ref.rollout
    if section.mode != "async":
        raise ConfigError(
            f"actor_rollout_ref.rollout.mode is {section.mode}, and agent loops need inference servers "
            f"(verl {detect().version}; from 0.7.0 there is no other mode). Set it to async."
        )
    if OmegaConf.is_missing(section, "name"):
        raise ConfigError("Set actor_rollout_ref.rollout.name to the inference engine: vllm or sglang, say.")


def place_standalone(config: DictConfig) -> int:
    """Servers with no trainer take the rollout's nodes if it names any, or the trainer's. Returns their GPUs."""
    section = config.actor_rollout_ref.rollout
    if section.get("nnodes"):
        shape = pool_shape(section, ROLLOUT)
    else:
        shape = pool_shape(config.trainer, "trainer")
        # From 0.7.1 verl reads these, and not the trainer's.
        if "nnodes" in section:
            section.nnodes, section.n_gpus_per_node = len(shape), shape[0]
    check_replicas(section, sum(shape))
    engines.load_from_disk(config)
    return sum(shape)


def check_replicas(section: DictConfig, gpus: int) -> None:
    # verl rounds the number of replicas down, even to none.
    if gpus % (size := replica_size(section)):
        raise ConfigError(
            f"{gpus} GPUs cannot be divided into replicas of {size}. "
            f"Change the number of GPUs, or {', '.join(PARALLEL_SIZES)} under {ROLLOUT}."
        )


def for_training(config: DictConfig) -> DictConfig:
    """A checked copy to build workers from. Its optimizers have the length of the run, as under verl's trainer."""
    from hydra.errors import InstantiationException
    from verl.utils.config import validate_config

    pool_shape(config.trainer, "trainer")
    config = copy.deepcopy(config)
    trained = {"actor_rollout_ref.actor": config.actor_rollout_ref.actor}
    if needs_critic(config):
        trained["critic"] = config.critic
    for name, role in trained.items():
        _set_schedule_length(role.optim, name, config.trainer.total_training_steps)
        if role.strategy == "megatron" and role.optim.total_training_steps <= 0:
            role.optim.total_training_steps = ENDLESS

    # The caller's loop makes the batches, so data.train_batch_size says nothing about them.
    trial = copy.deepcopy(config)
    trial.data.train_batch_size = max(role.ppo_mini_batch_size for role in trained.values())
    try:
        validate_config(trial, use_reference_policy=needs_reference_policy(config), use_critic=needs_critic(config))
    except (AssertionError, ValueError, InstantiationException) as error:
        raise ConfigError(f"verl {detect().version} refuses this config: {error}") from error
    return config


def _set_schedule_length(optim: DictConfig, role: str, steps: int | None) -> None:
    if steps is not None:
        optim.total_training_steps = steps
    styles = {optim.get(key) for key in ("warmup_style", "lr_scheduler_type", "lr_decay_style")}
    warms_up_by_ratio = optim.lr_warmup_steps_ratio > 0 and (optim.lr_warmup_steps or 0) <= 0
    if optim.total_training_steps <= 0 and (warms_up_by_ratio or styles - {None, "constant"}):
        raise ConfigError(
            f"The learning-rate schedule of {role}.optim depends on the length of the run, "
            "which only your loop knows. Set trainer.total_training_steps."
        )
