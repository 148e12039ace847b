"""What the chosen release's trainer computes outside its workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from verl_compat.catalog.maths import Maths, Rule
from verl_compat.native import replacing
from verl_compat.native.like import aggregation, settings

if TYPE_CHECKING:
    from omegaconf import DictConfig


def install(config: DictConfig) -> None:
    """For the process of a trainer that `run` does not build. `config` is settled."""


class TrainerMaths:
    def __init__(self, config: DictConfig, maths: Maths) -> None:
        from verl.trainer.ppo import core_algos

        self.config, self.maths = config, maths
        #: The step's values, which take the place of those that the installed release logs.
        self.metrics: dict[str, float] = {}
        replacing.everywhere(core_algos.agg_loss, self._aggregate_entropy)

    def _aggregate_entropy(self, loss_mat: Any, loss_mask: Any, loss_agg_mode: str, **_: Any) -> Any:
        norm = settings.training(self.config, self.maths, "actor").norm
        entropy = aggregation.aggregate(loss_mat, loss_mask, loss_agg_mode, self.maths, norm)
        self.metrics.setdefault("actor/entropy", entropy.item())
        return entropy

    def note_lengths(self, prompts: Sequence[int], responses: Sequence[int]) -> None:
        rollout = self.config.actor_rollout_ref.rollout
        for name, lengths, limit in (
            ("prompt_length", prompts, rollout.prompt_length),
            ("response_length", responses, rollout.response_length),
            ("response_length_non_aborted", [length for length in responses if length], rollout.response_length),
        ):
            if lengths:
                clipped = max(lengths) if Rule.LONGEST_IS_THE_LIMIT in self.maths.rules else limit
                self.metrics[f"{name}/clip_ratio"] = lengths.count(clipped) / len(lengths)

    def correct_advantages(self, batch: Any) -> None:
        from verl.utils.torch_functional import masked_whiten

        if self.config.algorithm.adv_estimator != "reinforce_plus_plus":
            return
        rewards, mask = batch.batch["token_level_rewards"], batch.batch["response_mask"].bool()
        crosses = Rule.RETURNS_CROSS_TOOL_TOKENS in self.maths.rules
        returns, later = rewards.clone(), rewards.new_zeros(len(rewards))
        for place in range(rewards.shape[1] - 1, -1, -1):
            returns[:, place] += self.config.algorithm.gamma * later
            later = returns[:, place].where(mask[:, place], later * crosses)
        batch.batch["returns"] = returns * mask if crosses else returns
        batch.batch["advantages"] = masked_whiten(returns, mask) * mask
