"""Gives each micro-batch the weight that the chosen maths give it, and notes its losses. This runs in the worker.

verl's own losses stay. They call `agg_loss`, whose result the worker scales by a factor of its own. So ours returns
the chosen share, divided by that factor.
"""

from __future__ import annotations

import math
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo import core_algos

from verl_compat.catalog.maths import Rule
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original
from verl_compat.maths import order
from verl_compat.maths.logged import MicroBatch, Steps
from verl_compat.maths.picking import Picker
from verl_compat.maths.plan import Plan, Totals, aggregate, gspo_mode


@dataclass
class Role:
    plan: Plan
    is_engine: bool
    #: The actor's `policy_loss` settings.
    loss_settings: SimpleNamespace | None = None
    steps: Steps = field(default_factory=list)

    def take_steps(self) -> Steps:
        steps, self.steps = self.steps, []
        for micro_batch in (micro_batch for step in steps for micro_batch in step):
            micro_batch.losses = [float(loss) for loss in micro_batch.losses]
        return steps


@dataclass
class PolicyLossCall:
    """What a policy loss does while it runs."""

    shape: torch.Size
    #: In place of the aggregation mode that it asks for.
    mode: str | None
    #: Whether it has asked for the size of the mini-batch, so that its result is a share of that one's mean.
    gives_share: bool = False


@dataclass
class MiniBatch:
    role: Role
    responses: int
    #: Whether the update has no other, so that the policy has not changed since it sampled.
    is_only: bool
    totals: Totals | None = None
    #: Their number, if they are of dynamic size.
    micro_batches: int | None = None
    #: The micro-batch's own, where the worker has put others in their place.
    old_log_probs: Tensor | None = None
    picker: Picker | None = None
    call: PolicyLossCall | None = None

    def note(self, loss: Tensor, responses: int) -> Tensor:
        """Takes a loss as the chosen maths compute it, and returns it as this worker must get it."""
        # Legacy workers multiply each micro-batch's loss by this, and engine workers by nothing.
        share = 1 / self.micro_batches if self.micro_batches and self.role.plan.megatron else responses / self.responses
        micro_batch = self.role.steps[-1][-1]
        micro_batch.weight = 1 if self.role.plan.has_engine_workers else share
        micro_batch.losses.append(loss.detach())
        return loss * (micro_batch.weight / (1 if self.role.is_engine else share))


_training: list[MiniBatch] = []


@contextmanager
def training(mini_batch: MiniBatch, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Around one optimizer step. Outside of it, the patches below change nothing."""
    role = mini_batch.role
    if role.plan.picks_tokens:
        mini_batch.picker = Picker(role.plan.loss_name, role.loss_settings, tensors)
    role.steps.append([])
    _training.append(mini_batch)
    try:
        yield
    finally:
        _training.pop()


@patch("verl.trainer.ppo.core_algos:agg_loss")
def aggregate_as_chosen(
    agg_loss: Callable[..., Tensor],
    loss_mat: Tensor,
    loss_mask: Tensor,
    loss_agg_mode: str,
    *args: object,
    **options: object,
) -> Tensor:
    """Up to 0.7.1 a loss is the mean of its micro-batches' means, and from 0.8.0 one mean over the mini-batch."""
    if not _training:
        return agg_loss(loss_mat, loss_mask, loss_agg_mode, *args, **options)
    now = _training[-1]
    plan, call = now.role.plan, now.call
    whole = now.totals if plan.over_whole_batch else None
    if call is None:
        if plan.role == "critic":
            now.role.steps[-1].append(MicroBatch())
        return now.note(aggregate(loss_mat, loss_mask, loss_agg_mode, plan.maths, plan.norm, whole), len(loss_mask))
    # The totals count tokens, so they say nothing about a mask of another shape.
    call.gives_share = loss_mask.shape == call.shape
    mode = call.mode or loss_agg_mode
    return aggregate(loss_mat, loss_mask, mode, plan.maths, plan.norm, whole if call.gives_share else None)


@patch("verl.utils.seqlen_balancing:rearrange_micro_batches")
def split_as_chosen(
    rearrange: Original, batch: Mapping[str, Tensor], max_token_len: int, *args: object, **options: Any
) -> object:
    """A mean of micro-batches depends on which responses share one, and on how many there are."""
    if not _training:
        return rearrange(batch, max_token_len, *args, **options)
    plan = _training[-1].role.plan
    if plan.over_whole_batch:
        parts = rearrange(batch, max_token_len, *args, **options)
    else:
        tokens = batch["input_ids"]
        lengths = (tokens.offsets().diff() if tokens.is_nested else batch["attention_mask"].sum(-1)).tolist()
        count = max(options.get("min_num_micro_batch") or 1, min(len(lengths), math.ceil(sum(lengths) / max_token_len)))
        with _balance_these_sizes.apply(order.sizes(lengths, plan.maths)):
            # No limit, since 0.9.1 adds micro-batches until each is within it.
            parts = rearrange(batch, torch.iinfo(torch.int32).max, *args, **{**options, "min_num_micro_batch": count})
    _training[-1].micro_batches = len(parts[0])
    return parts


@patch("verl.utils.seqlen_balancing:get_seqlen_balanced_partitions")
def _balance_these_sizes(sizes: list[int], split: Original, _: object, *args: object, **options: object) -> object:
    """0.6.0 balances the tokens of dynamic micro-batches, and later releases their work."""
    return split(sizes, *args, **options)


@patch("verl.trainer.ppo.core_algos:get_policy_loss_fn")
def weigh_policy_loss(find: Callable[[str], Original], name: str) -> Original:
    """A policy loss is scaled as a whole, since it may add to what `agg_loss` returns, or take its own mean."""
    return partial(_policy_loss_as_chosen, find(name), name)


def _policy_loss_as_chosen(policy_loss: Original, name: str, **inputs: Any) -> tuple[object, ...]:
    if not _training or _training[-1].call:
        return policy_loss(**inputs)
    now, mask = _training[-1], inputs["response_mask"]
    plan = now.role.plan
    now.role.steps[-1].append(MicroBatch())
    if now.is_only and plan.reuses_log_probs:
        inputs["old_log_prob"] = inputs["log_prob"].detach()
    elif now.old_log_probs is not None:
        inputs["old_log_prob"] = now.old_log_probs
    is_verl = getattr(policy_loss, "__module__", None) == core_algos.__name__
    mode = gspo_mode(plan.maths, inputs["loss_agg_mode"]) if is_verl and name == "gspo" else None
    call = now.call = PolicyLossCall(mask.shape, mode)
    with _noting_reads(inputs.get("config"), call):
        loss, *metrics = policy_loss(**inputs)
    if now.picker and is_verl and name == plan.loss_name:
        weights = inputs.get("rollout_is_weights")
        losses = now.picker.losses(**inputs) * (1 if weights is None else weights)
        loss = aggregate(losses, mask, inputs["loss_agg_mode"], plan.maths, plan.norm, now.totals)
    elif not call.gives_share and Rule.WEIGHS_OWN_MEANS in plan.maths.rules:
        loss = loss * (len(mask) / now.responses)
    now.call = None
    return now.note(loss, len(mask)), *metrics


@contextmanager
def _noting_reads(config: object, call: PolicyLossCall) -> Iterator[None]:
    """A loss may work out its share by itself, from the totals that engine workers leave in their config."""
    name = "global_batch_info"
    if not (totals := getattr(config, name, None)):
        yield
        return
    vars(config)[name] = _NotingTotals(totals, call)
    try:
        yield
    finally:
        vars(config)[name] = totals


class _NotingTotals(UserDict[str, object]):
    def __init__(self, totals: dict[str, object], call: PolicyLossCall) -> None:
        self.data, self._call = totals, call

    def __getitem__(self, key: str) -> object:
        self._call.gives_share = True
        return self.data[key]
