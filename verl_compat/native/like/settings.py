"""Reads `verl_compat.like`, and refuses what cannot be matched."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from verl_compat.catalog.maths import KEY, Maths, OtherMathsWarning, Rule, maths_of
from verl_compat.detection import detect
from verl_compat.errors import ConfigError
from verl_compat.native import choices
from verl_compat.native.settings import put

if TYPE_CHECKING:
    from omegaconf import DictConfig

#: `verl-compat run --like` sets this, for a program that takes no overrides.
VARIABLE = "VERL_COMPAT_LIKE"
NORM_MODE = "seq-mean-token-sum-norm"


@dataclass(frozen=True)
class Training:
    """How the chosen release trains one role of this job."""

    maths: Maths
    role: str
    megatron: bool
    #: The divisor of `NORM_MODE`. None for the longest reply of the micro-batch.
    norm: float | None
    shuffle_seed: int | None
    reuses_log_probs: bool
    #: The micro-batch settings that an engine worker must be given, since its critic does not read the config's.
    splitting: dict[str, Any]

    @property
    def over_whole_batch(self) -> bool:
        rule = Rule.WHOLE_BATCH_POLICY_LOSS if self.role == "actor" else Rule.WHOLE_BATCH_VALUE_LOSS
        return rule in self.maths.rules

    @property
    def has_engine_workers(self) -> bool:
        return Rule.WHOLE_BATCH_POLICY_LOSS in self.maths.rules


def chosen(config: DictConfig) -> Maths | None:
    from omegaconf import OmegaConf

    release = OmegaConf.select(config, KEY)
    return None if release is None else maths_of(release)


def compare_unmatched(project: str, written_for: str, rules: Iterable[Rule]) -> None:
    """For a project that drives verl's workers itself, so that `like` cannot reach them. `rules` bear on its job."""
    like, installed = os.environ.get(VARIABLE), detect().release
    differing = maths_of(like or written_for).rules ^ maths_of(installed).rules
    if not (names := dict.fromkeys(rule.value[1] for rule in rules if rule in differing)):
        return
    message = f"{project} gives other numbers on verl {installed} than on {like or written_for}: {'; '.join(names)}."
    advice = f"--like cannot change that in {project}'s trainer. Pass --like {installed} to accept the new numbers."
    if like:
        raise ConfigError(f"{message} {advice}")
    warnings.warn(f"{message} {advice}", OtherMathsWarning, stacklevel=2)


def prepare(config: DictConfig, *, resumes: bool = False) -> None:
    """Changes `config` in place, before any worker is built from it."""
    from omegaconf import OmegaConf

    if OmegaConf.select(config, KEY) is None and os.environ.get(VARIABLE):
        put(config, KEY, os.environ[VARIABLE])
    if (maths := chosen(config)) is None:
        return
    for role in ["actor", "critic"] if choices.needs_critic(config) else ["actor"]:
        section, plan = _section(config, role), training(config, maths, role)
        if reason := _obstacle(config, section, plan):
            raise ConfigError(f"{KEY}={maths.release} cannot be matched with {reason}, or remove {KEY}.")
        if not plan.megatron and plan.shuffle_seed is None:
            section.shuffle = False
        if role == "critic" and Rule.DYNAMIC_CRITIC in maths.rules:
            section.use_dynamic_bsz = True
    if Rule.ALWAYS_BALANCES in maths.rules:
        config.trainer.balance_batch = True


def training(config: DictConfig, maths: Maths, role: str) -> Training:
    section = _section(config, role)
    megatron = section.strategy == "megatron"
    limit = None if Rule.LONGEST_IS_THE_LIMIT in maths.rules else config.actor_rollout_ref.rollout.response_length
    bypasses = (config.algorithm.get("rollout_correction") or {}).get("bypass_mode")
    shuffles = section.shuffle and Rule.SHUFFLES_MINI_BATCHES in maths.rules
    return Training(
        maths,
        role,
        megatron,
        norm=section.get("loss_scale_factor") or limit,
        shuffle_seed=section.get("data_loader_seed", 42) if shuffles else None,
        reuses_log_probs=Rule.REUSES_LOG_PROBS in maths.rules and not megatron and not bypasses,
        splitting=_splitting(config, maths) if role == "critic" else {},
    )


def _splitting(config: DictConfig, maths: Maths) -> dict[str, Any]:
    critic = config.critic
    if critic.use_dynamic_bsz or Rule.DYNAMIC_CRITIC in maths.rules:
        return {"use_dynamic_bsz": True, "max_token_len_per_gpu": critic.ppo_max_token_len_per_gpu}
    return {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": critic.ppo_micro_batch_size_per_gpu}


def _section(config: DictConfig, role: str) -> DictConfig:
    return config.actor_rollout_ref.actor if role == "actor" else config.critic


def _obstacle(config: DictConfig, section: DictConfig, plan: Training) -> str | None:
    from omegaconf import OmegaConf

    name = "actor_rollout_ref.actor" if plan.role == "actor" else "critic"
    if section.strategy not in (*choices.FSDP, "megatron"):
        return f"{name}.strategy={section.strategy}. Choose fsdp, fsdp2 or megatron"
    for key in ("distillation.enabled", f"{name}.use_prefix_grouper", f"{name}.megatron.dynamic_context_parallel"):
        if OmegaConf.select(config, key):
            return f"{key}. Turn it off"
    if plan.megatron and section.shuffle and plan.has_engine_workers != choices.uses_engine(config):
        return f"{name}.shuffle under Megatron, whose workers seed it in another way. Turn it off"
    if section.loss_agg_mode == "token-sum" and Rule.WHOLE_BATCH_VALUE_LOSS not in plan.maths.rules:
        return f"{name}.loss_agg_mode=token-sum, which that release does not have. Choose another mode"
    if section.loss_agg_mode == NORM_MODE and plan.norm is None and plan.role == "actor" and section.use_dynamic_bsz:
        return f"{NORM_MODE} and {name}.use_dynamic_bsz. Set {name}.loss_scale_factor"
    is_static = plan.splitting.get("use_dynamic_bsz") is False
    if is_static and section.get("ppo_micro_batch_size") and choices.uses_engine(config):
        return f"{name}.ppo_micro_batch_size. Set {name}.ppo_micro_batch_size_per_gpu in its place"
    return None
