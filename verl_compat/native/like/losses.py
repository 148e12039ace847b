"""Gives each micro-batch the weight that the chosen release gives it, and notes its losses. This runs in the worker.

verl's own losses stay. All of them call `agg_loss`, whose result the worker scales by a factor of its own. So ours
returns the chosen release's share, divided by that factor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unittest import mock

import torch
from verl.trainer.ppo import core_algos
from verl.utils import seqlen_balancing

from verl_compat.catalog.maths import Rule
from verl_compat.native import replacing
from verl_compat.native.like import order
from verl_compat.native.like.aggregation import Totals, aggregate
from verl_compat.native.like.logged import MicroBatch, Report
from verl_compat.native.like.settings import Training


@dataclass
class Role:
    plan: Training
    is_engine: bool
    optimizer: Any
    steps: list[list[MicroBatch]] = field(default_factory=list)
    rate: float = 0.0


@dataclass
class MiniBatch:
    role: Role
    replies: int
    #: Whether the update has no other, so that the policy has not changed since it sampled.
    is_only: bool
    totals: Totals | None = None
    #: Their number, if they are of dynamic size.
    micro_batches: int | None = None
    #: The micro-batch's own, where the worker has put others in their place.
    old_log_probs: Any = None
    in_policy_loss: bool = False
    #: Set while a policy loss runs that has an aggregation mode of its own.
    mode: str | None = None

    def note(self, loss: Any, replies: int) -> Any:
        """Takes a loss as the chosen release computes it, and returns it as this worker must get it."""
        # Legacy workers multiply each micro-batch's loss by this, and engine workers by nothing.
        share = 1 / self.micro_batches if self.micro_batches and self.role.plan.megatron else replies / self.replies
        micro_batch = self.role.steps[-1][-1]
        micro_batch.weight = 1 if self.role.plan.has_engine_workers else share
        micro_batch.losses.append(loss.detach())
        return loss * (micro_batch.weight / (1 if self.role.is_engine else share))


ROLES: dict[str, Role] = {}
_training: list[MiniBatch] = []


@contextmanager
def training(mini_batch: MiniBatch) -> Iterator[None]:
    """Around one optimizer step."""
    role = mini_batch.role
    role.rate = _rate(role)
    role.steps.append([])
    _training.append(mini_batch)
    try:
        yield
    finally:
        _training.pop()


def take_report(name: str) -> Report | None:
    role = ROLES[name]
    steps, role.steps = role.steps, []
    if not any(steps):
        return None
    for micro_batch in (micro_batch for step in steps for micro_batch in step):
        micro_batch.losses = [float(loss) for loss in micro_batch.losses]
    return Report(steps, role.rate, _rate(role))


def _rate(role: Role) -> float:
    return float(role.optimizer.param_groups[0]["lr"])


@cache
def replace_aggregation() -> None:
    agg_loss, rearrange = core_algos.agg_loss, seqlen_balancing.rearrange_micro_batches

    def aggregate_as_chosen(loss_mat: Any, loss_mask: Any, loss_agg_mode: str, *args: Any, **options: Any) -> Any:
        if not _training:
            return agg_loss(loss_mat, loss_mask, loss_agg_mode, *args, **options)
        now = _training[-1]
        plan = now.role.plan
        if plan.role == "critic":
            now.role.steps[-1].append(MicroBatch())
        whole = now.totals if plan.over_whole_batch else None
        loss = aggregate(loss_mat, loss_mask, now.mode or loss_agg_mode, plan.maths, plan.norm, whole)
        return loss if now.in_policy_loss else now.note(loss, len(loss_mask))

    def rearrange_as_chosen(batch: Any, max_token_len: int, *args: Any, **options: Any) -> Any:
        if not _training:
            return rearrange(batch, max_token_len, *args, **options)
        if _training[-1].role.plan.over_whole_batch:
            parts = rearrange(batch, max_token_len, *args, **options)
        else:
            parts = _split_as_chosen(rearrange, batch, max_token_len, *args, **options)
        _training[-1].micro_batches = len(parts[0])
        return parts

    replacing.everywhere(agg_loss, aggregate_as_chosen)
    replacing.everywhere(rearrange, rearrange_as_chosen)


def _split_as_chosen(rearrange: Callable[..., Any], batch: Any, limit: int, *args: Any, **options: Any) -> Any:
    """A mean of micro-batches depends on which replies share one, and on how many there are."""
    tokens = batch["input_ids"]
    lengths = (tokens.offsets().diff() if tokens.is_nested else batch["attention_mask"].sum(-1)).tolist()
    count = max(options.get("min_num_micro_batch") or 1, min(len(lengths), math.ceil(sum(lengths) / limit)))
    sizes, split = order.sizes(lengths, _training[-1].role.plan.maths), seqlen_balancing.get_seqlen_balanced_partitions
    with mock.patch.object(seqlen_balancing, split.__name__, lambda _, *rest, **named: split(sizes, *rest, **named)):
        # No limit, since 0.9.1 adds micro-batches until each is within it.
        return rearrange(batch, torch.iinfo(torch.int32).max, *args, **{**options, "min_num_micro_batch": count})


def replace_policy_loss(name: str) -> None:
    policy_loss = core_algos.get_policy_loss_fn(name)
    if getattr(policy_loss, "__module__", None) == __name__:
        return

    def policy_loss_as_chosen(**inputs: Any) -> Any:
        if not _training:
            return policy_loss(**inputs)
        now = _training[-1]
        plan = now.role.plan
        now.role.steps[-1].append(MicroBatch())
        if now.is_only and plan.reuses_log_probs:
            inputs["old_log_prob"] = inputs["log_prob"].detach()
        elif now.old_log_probs is not None:
            inputs["old_log_prob"] = now.old_log_probs
        if name == "gspo" and policy_loss.__module__ == core_algos.__name__:
            reads_mode = Rule.GSPO_READS_AGG_MODE in plan.maths.rules
            now.mode = inputs["loss_agg_mode"] if reads_mode else "seq-mean-token-mean"
        # Scaled as a whole, since it may add to what `agg_loss` returns, or take a mean of its own as geo_mean does.
        now.in_policy_loss = True
        loss, *metrics = policy_loss(**inputs)
        now.in_policy_loss, now.mode = False, None
        return now.note(loss, len(inputs["response_mask"])), *metrics

    core_algos.POLICY_LOSS_REGISTRY[name] = policy_loss_as_chosen
