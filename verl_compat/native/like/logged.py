"""The losses and the learning rate as the chosen release logs them."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from verl_compat.catalog.maths import Rule
from verl_compat.native.like.settings import Training

if TYPE_CHECKING:
    from omegaconf import DictConfig


@dataclass
class MicroBatch:
    #: The policy or value loss, then the entropy if it was computed, then the KL loss if there is one.
    losses: list[Any] = field(default_factory=list)
    #: What the chosen release multiplies them by.
    weight: float = 1


class Report(NamedTuple):
    """One rank's optimizer steps since it last reported."""

    steps: list[list[MicroBatch]]
    rate: float
    next_rate: float


def rewrite(metrics: dict[str, Any], reports: list[Report], plan: Training, config: DictConfig) -> None:
    role, rules = plan.role, plan.maths.rules
    micro_batches = [micro_batch for report in reports for step in report.steps for micro_batch in step]

    def mean(place: int) -> float:
        return fmean(micro_batch.losses[place] for micro_batch in micro_batches)

    def per_step(place: int) -> float:
        shares = sum(micro_batch.losses[place] * micro_batch.weight for micro_batch in micro_batches)
        return shares / sum(len(report.steps) for report in reports)

    def logged(place: int) -> float:
        if plan.over_whole_batch:
            return per_step(place)
        if plan.megatron or plan.has_engine_workers:
            return mean(place)
        summed = per_step(place) * len(reports[0].steps)
        return summed if Rule.LOGS_SUM_OF_STEPS in rules else summed * len(reports) / len(micro_batches)

    for name in ("loss", "entropy_loss", "kl_loss"):
        metrics.pop(f"{role}/{name}", None)
    metrics[f"{role}/lr"] = reports[0].next_rate if Rule.LOGS_NEXT_RATE in rules else reports[0].rate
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
