"""Turns per-token losses into one number, by a chosen release's rules."""

from __future__ import annotations

from typing import Any, NamedTuple

from verl_compat.catalog.maths import Maths, Rule
from verl_compat.native.like.plan import NORM_MODE


class Totals(NamedTuple):
    """Of a mini-batch, as the mean over its data-parallel ranks, since the ranks' gradients are averaged."""

    replies: float
    tokens: float
    ranks: int


def aggregate(losses: Any, mask: Any, mode: str, maths: Maths, norm: float | None, whole: Totals | None = None) -> Any:
    """The mean of these replies, or with `whole` their share of that mini-batch's mean."""
    mask = mask.bool()
    sums, counts = losses.float().masked_fill(~mask, 0).sum(-1), mask.sum(-1)
    if mode == "token-mean":
        return sums.sum() / (max(whole.tokens, 1e-8) if whole else counts.sum().clamp(min=1))
    if mode == "token-sum":
        return sums.sum() * (whole.ranks if whole else 1)
    if whole or Rule.COUNTS_MASKED_REPLIES in maths.rules:
        replies = whole.replies if whole else len(mask)
    else:
        replies = counts.count_nonzero().clamp(min=1)
    if mode == "seq-mean-token-mean":
        return (sums / counts.clamp(min=1)).sum() / replies
    if mode == "seq-mean-token-sum":
        return sums.sum() / replies
    if mode == NORM_MODE:
        longest = mask.any(0).cumsum(0).argmax() + 1
        return sums.sum() / (norm or longest) / (replies if Rule.NORM_IS_MEAN_OF_REPLIES in maths.rules else 1)
    raise ValueError(f"There is no loss_agg_mode {mode!r}.")
