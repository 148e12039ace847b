"""Writes a job's maths into its config, and refuses what cannot be matched."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from verl_compat.catalog.maths import INSTALLED, KEY, SETTLED, Maths, Rule, describe
from verl_compat.checkpoints import resuming
from verl_compat.errors import ConfigError
from verl_compat.installed import choices
from verl_compat.installed.choices import put
from verl_compat.maths import choice, correction
from verl_compat.maths.choice import SHUFFLE_SEED, chosen
from verl_compat.maths.plan import NORM_MODE, Plan, differing_rules, plan_for, section_of, trained_roles

#: True if the user did not choose the maths, so that a checkpoint may.
IMPLIED = f"{SETTLED}.implied"
#: True if the implied maths are those of a new job, since no checkpoint was found.
_IS_NEW = f"{SETTLED}.is_new"


def prepare(config: DictConfig, *, resumes: bool = False) -> None:
    """Changes `config` in place, before any worker is built from it. `resumes` is as in `settling.settle`."""
    if (name := choice.asked_for(config)) is None:
        with resuming.found(config) if resumes else nullcontext() as checkpoint:
            name = choice.implied(config, checkpoint)
        put(config, IMPLIED, True)
        put(config, _IS_NEW, checkpoint is None)
    put(config, KEY, name)
    correction.settle(config, maths := chosen(config))
    if maths is None:
        return
    for role in trained_roles(config):
        _fit_section(config, maths, role)
        if reason := _obstacle(config, plan_for(config, maths, role)):
            raise ConfigError(
                f"{KEY}={name} cannot be matched with {reason}, or set +{KEY}={INSTALLED} to take the installed "
                "release's own maths."
            )
    if Rule.ALWAYS_BALANCES in maths.rules:
        config.trainer.balance_batch = True


def of_checkpoint(config: DictConfig, folder: Path) -> str | None:
    """The maths that running workers must change to as they load `folder`, if any."""
    name = choice.implied(config, folder) if OmegaConf.select(config, IMPLIED) else None
    return None if name == OmegaConf.select(config, KEY) else name


def refuse_late_checkpoint(config: DictConfig) -> None:
    """A node that joins after the config was settled may bring a checkpoint with other maths."""
    if not OmegaConf.select(config, _IS_NEW):
        return
    with resuming.found(config) as folder:
        if folder and (name := of_checkpoint(config, folder)):
            raise ConfigError(
                f"{folder} is on a node that joined the cluster after the job had chosen its maths. "
                f"Start the job again with +{KEY}={name}, to keep those of that checkpoint."
            )


def with_implied(config: DictConfig, name: str) -> DictConfig:
    """A copy of a config that is not settled."""
    OmegaConf.set_readonly(config := copy.deepcopy(config), False)
    put(config, KEY, name)
    put(config, IMPLIED, True)
    return config


def switched(before: DictConfig, after: DictConfig, folder: Path) -> DictConfig:
    """`after`, unless the workers would have had to be built with it."""
    if any(section_of(before, role) != section_of(after, role) for role in trained_roles(before)):
        name = after.verl_compat.like
        raise ConfigError(
            f"{folder} was trained with {KEY}={name}, which needs other workers than these. Create them with "
            f"+{KEY}={name}, or with +{KEY}={before.verl_compat.like} to change the maths."
        )
    return after


def _fit_section(config: DictConfig, maths: Maths, role: str) -> None:
    """What verl's own settings can do, so that no worker has to be patched for it."""
    section, plan = section_of(config, role), plan_for(config, maths, role)
    if section.shuffle and Rule.FIXED_MINI_BATCHES in maths.rules:
        put(config, SHUFFLE_SEED, config.actor_rollout_ref.actor.get("data_loader_seed", 42))
        section.shuffle = False
    elif plan.shuffle_seed is None and not plan.megatron:
        section.shuffle = False
    if role == "critic" and Rule.DYNAMIC_CRITIC in maths.rules and not choices.uses_engine(config):
        section.use_dynamic_bsz = True
    if section.loss_agg_mode == NORM_MODE and Rule.LONGEST_IS_THE_LIMIT in choice.installed().rules:
        section.loss_scale_factor = plan.norm


def _obstacle(config: DictConfig, plan: Plan) -> str | None:
    section, rules = section_of(config, plan.role), plan.maths.rules
    name = "actor_rollout_ref.actor" if plan.role == "actor" else "critic"
    if section.loss_agg_mode == "token-sum" and Rule.WHOLE_BATCH_VALUE_LOSS not in rules:
        return f"{name}.loss_agg_mode=token-sum, which that release does not have. Choose another mode"
    if plan.megatron and section.shuffle and plan.has_engine_workers != choices.uses_engine(config):
        return f"{name}.shuffle under Megatron, whose workers seed it in another way. Turn it off"
    if not (differing := differing_rules(config, plan)):
        return None
    why = f", since verl's own workers differ in {describe(differing)}"
    if section.strategy not in (*choices.FSDP, "megatron"):
        return f"{name}.strategy={section.strategy}{why}. Choose fsdp, fsdp2 or megatron"
    switches = [f"{name}.use_prefix_grouper", f"{name}.megatron.dynamic_context_parallel"]
    for key in [*switches, "distillation.enabled"] if plan.role == "actor" else switches:
        if OmegaConf.select(config, key):
            return f"{key}{why}. Turn it off"
    if section.loss_agg_mode == NORM_MODE and plan.norm is None and plan.role == "actor" and section.use_dynamic_bsz:
        return f"{NORM_MODE} and {name}.use_dynamic_bsz. Set {name}.loss_scale_factor"
    return None
