"""`kl_cov` and `clip_cov` with tokens that are picked from the whole mini-batch. This runs in the worker.

verl picks in each micro-batch, and at least one token there. No pass has the new log-probs of a whole mini-batch, so
these use the old ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from verl.utils.device import get_device_name

if TYPE_CHECKING:
    from verl.workers.config import ActorConfig

_FIELDS = ("response_mask", "advantages", "old_log_probs")


class Picker:
    def __init__(self, name: str, settings: Any, mini_batch: Mapping[str, Tensor]) -> None:
        """`settings` is `policy_loss`. Every rank calls this, and those that share their responses count them alike."""
        self._name, self._settings = name, settings
        mask, advantages, log_probs = (_padded(mini_batch[key]) for key in _FIELDS)
        sums = torch.stack([(tensor * mask).sum(dtype=torch.float64) for tensor in (mask, advantages, log_probs)])
        torch.distributed.all_reduce(sums)
        tokens, *totals = sums.tolist()
        self._means = [total / max(tokens, 1) for total in totals]
        count = max(int(tokens * getattr(settings, f"{name}_ratio")), 1)
        scores = self._score(advantages, log_probs)[mask.bool()]
        scores = torch.cat([scores, scores.new_zeros(count)]).topk(count).values
        of_ranks = [torch.empty_like(scores) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(of_ranks, scores)
        self._lowest = torch.cat(of_ranks).topk(count).values[-1].item()

    def losses(
        self, old_log_prob: Tensor, log_prob: Tensor, advantages: Tensor, config: ActorConfig, **_: object
    ) -> Tensor:
        """For each token of a micro-batch. `config` is the actor's."""
        scores = self._score(advantages, old_log_prob)
        picked = (scores >= self._lowest) & (scores > 0)
        change = log_prob - old_log_prob
        losses = -advantages * change.exp()
        if self._name == "kl_cov":
            return losses + self._settings.ppo_kl_coef * change.abs() * picked
        low, high = (
            config.clip_ratio if end is None else end for end in (config.clip_ratio_low, config.clip_ratio_high)
        )
        clipped = -advantages * change.exp().clamp(1 - low, 1 + high)
        return torch.where(clipped > losses, clipped, losses * ~picked)

    def _score(self, advantages: Tensor, log_probs: Tensor) -> Tensor:
        """The tokens with the highest are picked, and none at or below zero."""
        covariance = (advantages.float() - self._means[0]) * (log_probs.float() - self._means[1])
        if self._name == "kl_cov":
            return covariance
        is_within = (self._settings.clip_cov_lb < covariance) & (covariance < self._settings.clip_cov_ub)
        # This stands for a random draw. It is the same on each rank and release, and rounding hardly moves it.
        places = torch.arange(advantages.shape[1], device=advantages.device)
        return (1 + (advantages.float() * 37.7 + places * 0.618034) % 1) * is_within


def _padded(tensor: Tensor) -> Tensor:
    return (tensor.to_padded_tensor(0) if tensor.is_nested else tensor).float().to(get_device_name())
