"""Enters a user's policy loss in verl's registry, with the installed release's signature. This runs in the worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from verl_compat.native import traits

if TYPE_CHECKING:
    from verl_compat.algorithms.functions import PolicyLoss

#: 0.6.0 logs these for every loss, and gets zeros for them.
PLACEHOLDERS = ("actor/pg_clipfrac", "actor/pg_clipfrac_lower")
_metrics: list[tuple[str, float]] = []


def install(name: str, per_token: PolicyLoss, worker: Any) -> None:
    from verl.trainer.ppo import core_algos
    from verl.utils.torch_functional import masked_mean

    returns_metrics = bool(traits.LOSSES_RETURN_METRICS)

    def policy_loss(*, loss_agg_mode: str, config: Any, rollout_is_weights: Any = None, **tensors: Any) -> Any:
        mask, old, new = (tensors[key] for key in ("response_mask", "old_log_prob", "log_prob"))
        losses, metrics = per_token(old, new, tensors["advantages"], mask)
        _metrics.extend(metrics.items())
        if rollout_is_weights is not None:
            losses = losses * rollout_is_weights
        # Engine workers leave the size of the whole mini-batch there.
        loss = core_algos.agg_loss(losses, mask, loss_agg_mode, **getattr(config, "global_batch_info", {}))
        kl = masked_mean(old - new, mask).detach()
        return (loss, {"actor/ppo_kl": kl.item()}) if returns_metrics else (loss, kl * 0, kl, kl * 0)

    core_algos.POLICY_LOSS_REGISTRY[name] = policy_loss


def take_metrics(process: Any) -> list[tuple[str, float]]:
    taken = list(_metrics)
    _metrics.clear()
    return taken
