"""Puts a user's policy loss and the job's maths into the workers, and collects what they log."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from verl_compat.algorithms import functions
from verl_compat.catalog.maths import Rule
from verl_compat.cluster import shipping
from verl_compat.maths import choice, logged
from verl_compat.maths.changes import Changes, changes_for, send

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray import ObjectRef

    from verl_compat.algorithms.functions import PolicyLoss
    from verl_compat.installed.protocols import WorkerGroup

#: The attribute of a worker group that says what its workers have been given.
_GIVEN = "verl_compat_changes"


class Losses:
    """Where the workers are right as they are, it never calls one."""

    def __init__(self, config: DictConfig, policy_loss: PolicyLoss | None, **groups: WorkerGroup | None) -> None:
        """`groups` are `actor` and `critic`, with their models built."""
        self._config, self._has_own_loss = config, policy_loss is not None
        self._groups = {role: group for role, group in groups.items() if group is not None}
        if policy_loss is not None:
            name = config.actor_rollout_ref.actor.policy_loss.loss_mode
            shipping.run_in(
                self._groups["actor"], partial(functions.install_policy_loss, name, policy_loss), role="actor"
            )
        maths = choice.chosen(config)
        self._changes = {role: changes_for(config, maths, role, aggregates=self._has_own_loss) for role in self._groups}
        self._logs_next_rate = bool(maths and Rule.LOGS_NEXT_RATE in maths.rules)
        own_logs_next = Rule.LOGS_NEXT_RATE in choice.installed().rules or not choice.has_default_workers(config)
        self._corrects_rate = maths is not None and self._logs_next_rate != own_logs_next
        self._rates: dict[str, ObjectRef] = {}

    def install(self, *roles: str) -> None:
        for role in self._groups.keys() & roles:
            self._give(role, self._changes[role])

    def uninstall(self) -> None:
        for role, changes in self._changes.items():
            if vars(self._groups[role]).get(_GIVEN) == changes:
                self._give(role, Changes())

    def begin(self, *roles: str) -> None:
        """Before these roles' updates."""
        self.install(*roles)
        if self._corrects_rate and not self._logs_next_rate:
            self._rates.update({role: self._ask_for_rate(role) for role in self._groups.keys() & roles})

    def complete(self, metrics: dict[str, Any], *roles: str) -> None:
        """Add to `metrics` what these roles have noted since the last call."""
        self.follow_maths(metrics, *roles)
        self.add_own_metrics(metrics, *roles)

    def follow_maths(self, metrics: dict[str, Any], *roles: str) -> None:
        import ray

        for role in self._groups.keys() & roles:
            if self._corrects_rate and f"{role}/lr" in metrics:
                rate = ray.get(self._rates.pop(role, None) or self._ask_for_rate(role))
                metrics.update({} if rate is None else {f"{role}/lr": rate})
            if plan := self._changes[role].plan:
                ranks = shipping.run_in(self._groups[role], _take_steps, role)
                # Under pipeline parallelism only the last stage has losses.
                if ranks := [steps for steps in ranks if any(steps)]:
                    logged.rewrite(metrics, ranks, plan, self._config)

    def add_own_metrics(self, metrics: dict[str, Any], *roles: str) -> None:
        if self._has_own_loss and "actor" in roles:
            for name in functions.PLACEHOLDERS:
                metrics.pop(name, None)
            values = defaultdict(list)
            for of_rank in shipping.run_in(self._groups["actor"], functions.take_metrics):
                for name, value in of_rank:
                    values[name].append(value)
            metrics.update({name: fmean(each) for name, each in values.items()})

    def _give(self, role: str, changes: Changes) -> None:
        group = self._groups[role]
        if vars(group).get(_GIVEN, Changes()) != changes:
            send(group, role, changes)
            vars(group)[_GIVEN] = changes

    def _ask_for_rate(self, role: str) -> ObjectRef:
        """Ray's reference to the answer, so that a step does not wait for it."""
        return shipping.start_in(self._groups[role].workers[:1], _learning_rate, role, role=role)[0]


def _take_steps(_process: object, role: str) -> logged.Steps:
    from verl_compat.maths.workers import take_steps

    return take_steps(role)


def _learning_rate(worker: object, role: str) -> float | None:
    from verl_compat.maths.workers import learning_rate

    return learning_rate(worker, role)
