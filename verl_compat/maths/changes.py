"""What must change in a role's workers, so that they train as the job's maths and settings say."""

from __future__ import annotations

import os
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from verl_compat.catalog.maths import INSTALLED, SOURCE_VARIABLE, Maths, Rule, maths_of, maths_of_source
from verl_compat.cluster import shipping
from verl_compat.installed import choices, traits
from verl_compat.installed.patching import patch
from verl_compat.maths import choice, correction
from verl_compat.maths.plan import Plan, differing_rules, plan_for

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.installed.protocols import Original, WorkerGroup

_UPDATES = {"actor": "update_actor", "critic": "train_mini_batch"}


class MicroBatches(NamedTuple):
    """The first of these that is set decides."""

    tokens: int | None
    rows_per_rank: int | None = None
    rows: int = 1


@dataclass(frozen=True)
class Changes:
    """With the defaults, nothing changes."""

    plan: Plan | None = None
    #: The actor's `policy_loss` section.
    loss_settings: SimpleNamespace | None = None
    micro_batches: MicroBatches | None = None
    correction: dict[str, object] | None = None
    reads_old_log_probs: bool = False
    kl_with_plus: bool = False


def changes_for(
    config: DictConfig, maths: Maths | None, role: str, *, aggregates: bool = False, always: bool = False
) -> Changes:
    """`aggregates` is as in `differing_rules`. `always` gives the maths also where no differing rule is seen."""
    plan = maths and plan_for(config, maths, role)
    if plan and not always and not differing_rules(config, plan, aggregates=aggregates):
        plan = None
    if role == "critic":
        return Changes(plan, micro_batches=maths and _critics_micro_batches(config, maths))
    actor = config.actor_rollout_ref.actor
    return Changes(
        plan,
        loss_settings=SimpleNamespace(**actor.policy_loss) if plan and plan.picks_tokens else None,
        correction=correction.for_workers(config),
        # With one mini-batch, the legacy FSDP actor takes its own log-probs for the old ones.
        reads_old_log_probs=choices.bypasses(config) and choices.uses_fsdp(config) and not choices.uses_engine(config),
        kl_with_plus=actor.use_kl_loss and actor.kl_loss_type.endswith("+") and not traits.KL_TAKES_PLUS,
    )


def send(group: WorkerGroup, role: str, changes: Changes) -> None:
    """`group` has built its models."""
    shipping.run_in(group, "verl_compat.maths.workers:install", role, changes, role=role)


def _critics_micro_batches(config: DictConfig, maths: Maths) -> MicroBatches | None:
    critic = config.critic
    if not choices.uses_engine(config):
        return None
    if critic.use_dynamic_bsz or Rule.DYNAMIC_CRITIC in maths.rules:
        return None if choice.has_default_workers(config) else MicroBatches(critic.ppo_max_token_len_per_gpu)
    return MicroBatches(None, critic.ppo_micro_batch_size_per_gpu, critic.get("ppo_micro_batch_size") or 1)


def chosen(config: DictConfig, written_for: str) -> Maths | None:
    """None where the installed workers have those maths already."""
    source = os.environ.get(SOURCE_VARIABLE, INSTALLED)
    name = choice.asked_for(config) or maths_of_source(written_for if source == INSTALLED else source).name
    return None if name == INSTALLED or maths_of(name).rules == choice.installed().rules else maths_of(name)


def follow(config: DictConfig, written_for: str, *roles: str) -> None:
    """For the worker groups that this process starts from now on. `config` has verl's sections for `roles`."""
    if maths := chosen(config, written_for):
        # A project may choose another loss for each update, so any rule may bear on it.
        change_new_groups.apply({role: changes_for(config, maths, role, always=True) for role in roles})


@patch("verl.single_controller.ray.base:RayWorkerGroup.spawn")
def change_new_groups(changes: dict[str, Changes], spawn: Original, *args: object, **options: object) -> object:
    """The models of a new group are not built yet, so its workers are changed at its first update."""
    groups = spawn(*args, **options)
    for name, group in groups.items():
        for role in (role for role in changes if role in name):
            change_before_update.on(group, group, role, changes[role], name=_UPDATES[role])
    return groups


@patch("verl.workers.engine_workers:ActorRolloutRefWorker.update_actor")
def change_before_update(
    group: WorkerGroup, role: str, changes: Changes, update: Original, *args: object, **options: object
) -> object:
    """A project's own trainer must get the chosen maths too, so its worker group is changed before each update.

    That also drops what the workers noted in the last update, which nobody reads here.
    """
    send(group, role, changes)
    return update(*args, **options)
