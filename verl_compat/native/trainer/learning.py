"""What every one of verl's trainers does for the user's algorithm and for `verl_compat.like`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from verl.trainer.ppo import ray_trainer

from verl_compat.native import replacing
from verl_compat.native.like import order, settings as like
from verl_compat.native.like.trainer import TrainerMaths
from verl_compat.native.reward import contract
from verl_compat.native.workers.losses import Losses

if TYPE_CHECKING:
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer as Native

    from verl_compat.trainer.session import Session
else:
    Native = object


class Learning(Native):
    """Goes before verl's trainer in the bases. The v1 trainer overrides the methods that handle a batch."""

    session: Session
    like: TrainerMaths | None = None

    def _prepare_learning(self, actor: Any) -> None:
        """When the workers have built their models."""
        critic = self.critic_wg if self.use_critic else None
        self._losses = Losses(self.config, self.session.algorithm.policy_loss, actor=actor, critic=critic)
        if maths := like.chosen(self.config):
            self.like = TrainerMaths(self.config, maths)
        self._watch_advantages()

    def _watch_advantages(self) -> None:
        estimate = ray_trainer.compute_advantage

        def compute_advantage(data: Any, *args: Any, **options: Any) -> Any:
            contract.require_finite(data.batch["token_level_scores"], lambda: data)
            if self.like:
                width = data.batch["responses"].shape[1]
                mask = data.batch["attention_mask"]
                self.like.note_lengths(mask[:, :-width].sum(-1).tolist(), mask[:, -width:].sum(-1).tolist())
            data = self._estimate(estimate, data, *args, **options)
            self.session.learn_from(data)
            return data

        replacing.everywhere(estimate, compute_advantage)

    def _estimate(self, estimate: Any, data: Any, *args: Any, **options: Any) -> Any:
        """verl's advantages, unless the session is about to add the user's."""
        if self.session.algorithm.advantage is None:
            data = estimate(data, *args, **options)
            if self.like:
                self.like.correct_advantages(data)
        return data

    def _balance_batch(self, batch: Any, metrics: dict[str, Any], *args: Any, **options: Any) -> Any:
        if not self.like:
            return super()._balance_batch(batch, metrics, *args, **options)
        lengths = batch.batch["attention_mask"].sum(-1).tolist()
        rows, logged = order.balance(lengths, self.actor_rollout_wg, self.like.maths)
        batch.reorder(torch.tensor(rows))
        metrics.update(logged)

    def _complete_metrics(self, metrics: dict[str, Any]) -> None:
        if self.like:
            metrics.update(self.like.metrics)
            self.like.metrics = {}
        self._losses.complete(metrics, "actor", "critic")
