"""The calls of a training step whose shape differs between 0.6.0, 0.6.1 and 0.7.0."""

from typing import Any

from verl.trainer.ppo.ray_trainer import RayPPOTrainer

from verl_compat.native import (
    traits,
)


class DirectCalls(RayPPOTrainer):
    """0.6 calls its workers from within `fit`. These are the methods that 0.7.0 made of those calls."""

    def _compute_old_log_prob(self, batch: Any) -> tuple[Any, float]:
        return self.actor_rollout_wg.compute_log_prob(batch), 0

    def _compute_ref_log_prob(self, batch: Any) -> Any:
        return (self.actor_rollout_wg if self.ref_in_actor else self.ref_policy_wg).compute_ref_log_prob(batch)

    def _compute_values(self, batch: Any) -> Any:
        return self.critic_wg.compute_values(batch)

    def _update_critic(self, batch: Any) -> Any:
        return self.critic_wg.update_critic(batch)

    def _update_actor(self, batch: Any) -> Any:
        batch.meta_info["multi_turn"] = self.config.actor_rollout_ref.rollout.multi_turn.enable
        return self.actor_rollout_wg.update_actor(batch)

    def _compute_or_extract_reward(self, batch: Any, reward_fn: Any) -> tuple[Any, dict[str, Any]]:
        from verl.trainer.ppo.reward import compute_reward

        return compute_reward(batch, reward_fn)


BaseTrainer: Any = RayPPOTrainer if traits.TRAINER_HAS_STAGES else DirectCalls


def bypasses_old_log_probs(config: Any) -> bool:
    return bool((config.algorithm.get("rollout_correction") or {}).get("bypass_mode"))


def use_rollout_log_probs(config: Any, batch: Any) -> None:
    from verl.trainer.ppo import rollout_corr_helper as helper

    apply = getattr(helper, "apply_bypass_mode", None) or helper.apply_rollout_correction
    apply(
        batch=batch,
        rollout_corr_config=config.algorithm.rollout_correction,
        policy_loss_config=config.actor_rollout_ref.actor.policy_loss,
    )


def correct_for_rollout(trainer: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
    """Importance weights and rejection for the gap between the rollout's policy and the trainer's."""
    if not traits.ROLLOUT_CORRECTION:
        return trainer.compute_rollout_importance_weights_and_add_to_batch(batch)
    correction = trainer.config.algorithm.get("rollout_correction")
    if correction is None or "rollout_log_probs" not in batch.batch or bypasses_old_log_probs(trainer.config):
        return batch, {}

    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch

    return compute_rollout_correction_and_add_to_batch(batch, correction)
