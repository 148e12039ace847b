"""What every one of verl's trainers does for the user's algorithm and for the job's maths."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from omegaconf import OmegaConf

from verl_compat.catalog.maths import Maths, Rule
from verl_compat.installed.patching import patch
from verl_compat.job_config.algorithm import BALANCES
from verl_compat.maths import choice, order, trainer as maths_trainer
from verl_compat.reward import contract
from verl_compat.workers.losses import Losses

if TYPE_CHECKING:
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer as Native

    from verl_compat.installed.protocols import Batch, Original, WorkerGroup
    from verl_compat.trainer.base import Metrics
    from verl_compat.trainer.session import Session
else:
    Native = object


class Learning(Native):
    """Goes before verl's trainer in the bases. The v1 trainer overrides the methods that handle a batch."""

    session: Session
    maths: Maths | None = None

    def _prepare_learning(self, actor: WorkerGroup) -> None:
        """When the workers have built their models."""
        self._trained = {"actor": actor, **({"critic": self.critic_wg} if self.use_critic else {})}
        self._losses = Losses(self.config, self.session.algorithm.policy_loss, **self._trained)
        self._losses.install(*self._trained)
        self._logged_here = maths_trainer.install(self.config)
        self.maths, self._balances = choice.chosen(self.config), OmegaConf.select(self.config, BALANCES)
        self._watch_advantages()

    def _watch_advantages(self) -> None:
        show_batch.apply(self)

    def _estimate(self, estimate: Original, data: Batch, *args: object, **options: object) -> Batch:
        """verl's advantages, unless the session is about to add the user's."""
        self._losses.begin(*self._trained)
        # Up to 0.7.0 the actor gets this only from the pass for old log-probs, which bypass_mode leaves out.
        data.meta_info.setdefault("temperature", self.config.actor_rollout_ref.rollout.temperature)
        return estimate(data, *args, **options) if self.session.algorithm.advantage is None else data

    def _balance_batch(self, batch: Batch, metrics: Metrics, *args: object, **options: object) -> object:
        # The prefix grouper needs each prompt's responses on one rank. With other maths than its own, it is refused.
        if not self.maths or self.config.actor_rollout_ref.actor.get("use_prefix_grouper"):
            return super()._balance_batch(batch, metrics, *args, **options)
        batch.reorder(torch.tensor(self._order(batch.batch["attention_mask"].sum(-1).tolist(), self.maths, metrics)))
        return None

    def _order(self, lengths: list[int], maths: Maths, metrics: Metrics) -> list[int]:
        if Rule.FIXED_MINI_BATCHES in maths.rules:
            rows, logged = order.deal(lengths, self._trained, self.config, maths, balanced=self._balances)
        elif self._balances:
            rows, logged = order.balance(lengths, self._trained["actor"], maths)
        else:
            rows, logged = list(range(len(lengths))), {}
        metrics.update(logged)
        return rows

    def _complete_metrics(self, metrics: Metrics) -> None:
        metrics.update(self._logged_here)
        self._logged_here.clear()
        self._losses.complete(metrics, *self._trained)


@patch("verl.trainer.ppo.ray_trainer:compute_advantage")
def show_batch(trainer: Learning, estimate: Original, data: Batch, *args: object, **options: object) -> Batch:
    """An estimator in verl's registry does not get the batch, and nothing checks the scores.

    This is the one call between the scores and the update that every trainer makes with the whole batch.
    """
    contract.require_finite(data.batch["token_level_scores"], lambda: data)
    data = trainer._estimate(estimate, data, *args, **options)
    trainer.session.learn_from(data)
    return data
