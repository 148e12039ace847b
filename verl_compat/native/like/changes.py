"""What must change in a role's workers, so that they train as the job's maths and settings say."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from verl_compat.catalog.maths import Maths, Rule
from verl_compat.native import actors, choices, traits
from verl_compat.native.like import choice, correction
from verl_compat.native.like.plan import Plan, differing_rules, plan_for

if TYPE_CHECKING:
    from omegaconf import DictConfig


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
    correction: dict[str, Any] | None = None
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


def send(group: Any, role: str, changes: Changes) -> None:
    """`group` has built its models."""
    actors.in_each(group.workers, actors.on_role(role, actors.installer("like.workers", role=role, changes=changes)))


def _critics_micro_batches(config: DictConfig, maths: Maths) -> MicroBatches | None:
    critic = config.critic
    if not choices.uses_engine(config):
        return None
    if critic.use_dynamic_bsz or Rule.DYNAMIC_CRITIC in maths.rules:
        return None if choice.has_default_workers(config) else MicroBatches(critic.ppo_max_token_len_per_gpu)
    return MicroBatches(None, critic.ppo_micro_batch_size_per_gpu, critic.get("ppo_micro_batch_size") or 1)
