"""The losses as the chosen maths log them."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import Rule
from verl_compat.maths.plan import Plan

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch import Tensor


@dataclass
class MicroBatch:
    #: The policy or value loss, then the entropy if it was computed, then the KL loss if there is one.
    losses: list[Tensor | float] = field(default_factory=list)
    #: What the chosen release multiplies them by.
    weight: float = 1


#: One rank's optimizer steps since it last reported.
Steps = list[list[MicroBatch]]


def rewrite(metrics: dict[str, float], ranks: list[Steps], plan: Plan, config: DictConfig) -> None:
    role, rules = plan.role, plan.maths.rules
    micro_batches = [micro_batch for steps in ranks for step in steps for micro_batch in step]

    def mean(place: int) -> float:
        return fmean(micro_batch.losses[place] for micro_batch in micro_batches)

    def per_step(place: int) -> float:
        shares = sum(micro_batch.losses[place] * micro_batch.weight for micro_batch in micro_batches)
        return shares / sum(map(len, ranks))

    def logged(place: int) -> float:
        if plan.over_whole_batch:
            return per_step(place)
        if plan.megatron or plan.has_engine_workers:
            return mean(place)
        summed = per_step(place) * len(ranks[0])
        return summed if Rule.LOGS_SUM_OF_STEPS in rules else summed * len(ranks) / len(micro_batches)

    for name in ("loss", "entropy_loss", "kl_loss"):
        metrics.pop(f"{role}/{name}", None)
    if role == "critic":
        # verl halves the squared error after it has aggregated it.
        metrics["critic/vf_loss"] = logged(0) / 2
        if plan.has_engine_workers:
            metrics["critic/loss"] = per_step(0) / 2
        return
    actor = config.actor_rollout_ref.actor
    has_entropy = len(micro_batches[0].losses) > 1 + actor.use_kl_loss
    bonus = actor.entropy_coeff * logged(1) if has_entropy else 0
    metrics["actor/pg_loss"] = logged(0)
    if actor.use_kl_loss:
        metrics["actor/kl_loss"] = logged(-1)
    if plan.has_engine_workers:
        metrics["actor/loss"] = logged(0) - bonus + actor.kl_loss_coef * metrics.get("actor/kl_loss", 0)
        metrics.update({"actor/entropy_loss": logged(1)} if has_entropy else {})
    elif Rule.LOGS_SUM_OF_STEPS in rules and not plan.megatron:
        # These workers subtract the entropy bonus in place, before they read the policy loss.
        metrics["actor/pg_loss"] -= bonus
        metrics.setdefault("actor/kl_loss", 0.0)
        metrics.update({"actor/entropy": mean(1)} if has_entropy else {})
