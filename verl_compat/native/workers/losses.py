"""Puts a user's policy loss and a chosen release's maths into the workers, and collects what they log."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from verl_compat.native import actors
from verl_compat.native.like import logged, settings as like
from verl_compat.native.workers import policy_loss as own_loss

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.algorithms.functions import PolicyLoss


class Losses:
    """With neither, it never calls a worker."""

    def __init__(self, config: DictConfig, policy_loss: PolicyLoss | None, **groups: Any) -> None:
        """`groups` are `actor` and `critic`, with their models built."""
        self._config, self._groups, self._has_own_loss = config, groups, policy_loss is not None
        name = config.actor_rollout_ref.actor.policy_loss.loss_mode
        if policy_loss is not None:
            actors.in_actor_workers(groups["actor"], partial(own_loss.install, name, policy_loss))
        maths = like.chosen(config)
        self._plans = {role: like.training(config, maths, role) for role in groups if maths and groups[role]}
        for role, plan in self._plans.items():
            reach = actors.in_actor_workers if role == "actor" else actors.in_critic_workers
            reach(groups[role], actors.installer("like.workers", plan=plan, loss_mode=name))

    def complete(self, metrics: dict[str, Any], *roles: str) -> None:
        """Add to `metrics` what these roles have noted since the last call."""
        for role in roles:
            if plan := self._plans.get(role):
                reports = actors.in_each(self._groups[role].workers, partial(_take_report, role))
                if any(reports):
                    logged.rewrite(metrics, list(filter(None, reports)), plan, self._config)
        if self._has_own_loss and "actor" in roles:
            for name in own_loss.PLACEHOLDERS:
                metrics.pop(name, None)
            values = defaultdict(list)
            for of_rank in actors.in_each(self._groups["actor"].workers, own_loss.take_metrics):
                for name, value in of_rank:
                    values[name].append(value)
            metrics.update({name: fmean(each) for name, each in values.items()})


def _take_report(role: str, process: Any) -> logged.Report | None:
    from verl_compat.native.like.losses import take_report

    return take_report(role)
