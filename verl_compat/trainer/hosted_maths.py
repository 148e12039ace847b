"""Gives the job's maths to a program's own trainer, on the installed verl's workers.

Such a trainer may share no method with verl's. So its steps are seen from its calls to the workers and to the logger.
"""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from verl_compat.catalog.maths import Maths, Rule
from verl_compat.installed import choices
from verl_compat.installed.patching import patch
from verl_compat.maths import choice, order, trainer as maths_trainer
from verl_compat.maths.plan import trained_roles
from verl_compat.workers.losses import Losses

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.installed.protocols import Original, VerlTrainer, WorkerGroup

#: The workers keep each update's losses until they are logged, and a trainer may never use verl's logger.
_MOST_UNLOGGED_UPDATES = 100


def install(trainer: VerlTrainer, config: DictConfig) -> ExitStack:
    """For a trainer that is about to start its workers. `config` is its own, and is settled. Returns the undo."""
    undo, steps = ExitStack(), _Steps(config)
    undo.push(begin_update.apply(steps))
    undo.push(complete_metrics.apply(steps))
    # The prefix grouper needs each prompt's responses on one rank. With other maths than its own, it is refused.
    if (maths := choice.chosen(config)) and not config.actor_rollout_ref.actor.get("use_prefix_grouper"):
        given = config, maths, config.trainer.balance_batch
        if not inherits_order(trainer):
            undo.push(order_responses.apply(*given))  # Its own method may call verl's.
        else:
            undo.push(order_responses.on(trainer, *given))
            if Rule.FIXED_MINI_BATCHES in maths.rules:
                config.trainer.balance_batch = True  # Only then does verl ask for an order.
    return undo


def inherits_order(trainer: VerlTrainer) -> bool:
    method = getattr(type(trainer), "_balance_batch", None)
    return method is not None and method.__module__.startswith("verl.")


class _Steps:
    def __init__(self, config: DictConfig) -> None:
        self._config, self._has_critic = config, choices.needs_critic(config)
        self._logged_here = maths_trainer.install(config)
        self._losses: dict[str, Losses] = {}
        self._unlogged: Counter[str] = Counter()

    def before_call(self, group: WorkerGroup, method: str) -> None:
        """Where roles share a process, `method` begins with the role's name."""
        if method.endswith("update_actor"):
            self._begin("actor", group)
        elif self._has_critic and method.endswith(("update_critic", "train_mini_batch")):
            self._begin("critic", group)

    def _begin(self, role: str, group: WorkerGroup) -> None:
        if role not in self._losses:
            self._losses[role] = Losses(self._config, None, **{role: group})
        if self._unlogged[role] == _MOST_UNLOGGED_UPDATES:
            self._complete(role, {})
        self._unlogged[role] += 1
        self._losses[role].begin(role)

    def before_log(self, metrics: dict[str, object]) -> None:
        """A validation's log has no value of a role that trains."""
        for role in self._unlogged.keys() & {name.partition("/")[0] for name in metrics}:
            metrics.update(self._logged_here)
            self._logged_here.clear()
            self._complete(role, metrics)

    def _complete(self, role: str, metrics: dict[str, object]) -> None:
        del self._unlogged[role]
        self._losses[role].complete(metrics, role)


@patch("verl.single_controller.ray.base:RayWorkerGroup.execute_all_async")
def begin_update(steps: _Steps, execute: Any, method_name: str, *args: object, **options: object) -> object:
    """The workers of a program's own trainer need the job's maths before their first update.

    Every call to them passes here. A patch on the group itself would keep the program from pickling it.
    """
    steps.before_call(execute.__self__, method_name)
    return execute(method_name, *args, **options)


@patch("verl.utils.tracking:Tracking.log")
def complete_metrics(steps: _Steps, log: Original, data: dict[str, object], *args: object, **options: object) -> None:
    """A program's own trainer would log the losses and the learning rate as the installed release defines them."""
    steps.before_log(data)
    log(data, *args, **options)


@patch("verl.trainer.ppo.ray_trainer:RayPPOTrainer._balance_batch")
def order_responses(
    config: DictConfig,
    maths: Maths,
    balanced: bool,
    balance: Any,
    batch: Any,
    metrics: dict[str, object],
    *args: object,
    **options: object,
) -> object:
    """Releases differ in which responses share a rank and a mini-batch."""
    if args or options:
        return balance(batch, metrics, *args, **options)  # The program asks for an order of its own.
    trainer, is_queued = balance.__self__, hasattr(batch, "tags")
    if is_queued:
        batch = balance(batch, {})  # The v1 trainer also pads its batch here.
    lengths = [tag["seq_len"] for tag in batch.tags] if is_queued else batch.batch["attention_mask"].sum(-1).tolist()
    groups = {
        role: trainer.critic_wg if role == "critic" else trainer.actor_rollout_wg for role in trained_roles(config)
    }
    if Rule.FIXED_MINI_BATCHES in maths.rules:
        rows, logged = order.deal(lengths, groups, config, maths, balanced=balanced)
    else:
        rows, logged = order.balance(lengths, groups["actor"], maths)
    batch.reorder(rows if is_queued else torch.tensor(rows))
    metrics.update(logged)
    return batch if is_queued else None
