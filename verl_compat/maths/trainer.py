"""What a trainer computes outside its workers. This is for a process of the job, and never for the user's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import Maths, Rule
from verl_compat.installed import choices
from verl_compat.installed.patching import patch
from verl_compat.maths import choice, correction, plan
from verl_compat.maths.plan import plan_for

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch import Tensor

    from verl_compat.installed.protocols import Batch, Original


def install(config: DictConfig) -> dict[str, float]:
    """`config` is settled. Returns a dict that gets each step's values, where the workers would log over them."""
    from omegaconf import OmegaConf

    algorithm, actor = config.algorithm, config.actor_rollout_ref.actor
    logged: dict[str, float] = {}
    if algorithm.use_kl_in_reward:
        correction.accept_kl_with_plus.apply()
    if OmegaConf.select(config, f"{correction.SECTION}.rollout_is_batch_normalize"):
        correction.normalize_over_trained_rows.apply()
    if choices.bypasses(config):
        # 0.6.1 adds a key here in each step.
        OmegaConf.set_struct(actor.policy_loss, False)
    if (maths := choice.chosen(config)) is None:
        return logged
    own = choice.installed().rules
    if maths.rules != own and (actor.loss_agg_mode != "token-mean" or Rule.LOGS_SUM_OF_STEPS in own):
        aggregate_entropy.apply(maths, plan_for(config, maths, "actor").norm, logged)
    if algorithm.adv_estimator == "reinforce_plus_plus" and Rule.RETURNS_CROSS_TOOL_TOKENS in maths.rules ^ own:
        choose_returns.apply(maths)
    if Rule.LONGEST_IS_THE_LIMIT in maths.rules | own:
        log_clip_ratios.apply(maths, config.actor_rollout_ref.rollout)
    return logged


@patch("verl.trainer.ppo.core_algos:agg_loss")
def aggregate_entropy(
    maths: Maths,
    norm: float | None,
    logged: dict[str, float],
    _: object,
    loss_mat: Tensor,
    loss_mask: Tensor,
    loss_agg_mode: str,
    **options: object,
) -> Tensor:
    """The trainer's entropy follows the loss's aggregation, and the workers of 0.7 log theirs under its name."""
    entropy = plan.aggregate(loss_mat, loss_mask, loss_agg_mode, maths, norm)
    logged.setdefault("actor/entropy", entropy.item())
    return entropy


@patch("verl.trainer.ppo.core_algos:get_adv_estimator_fn")
def choose_returns(maths: Maths, find: Callable[[str], Original], name: str) -> Original:
    """Up to 0.8.0 the return of `reinforce_plus_plus` starts again at a tool's tokens. From 0.9.0 it passes them."""
    from verl.utils.torch_functional import masked_whiten

    def estimate(
        token_level_rewards: Tensor, response_mask: Tensor, config: DictConfig, **_: object
    ) -> tuple[Tensor, Tensor]:
        mask, crosses = response_mask.bool(), Rule.RETURNS_CROSS_TOOL_TOKENS in maths.rules
        returns, later = token_level_rewards.clone(), token_level_rewards.new_zeros(len(mask))
        for place in range(mask.shape[1] - 1, -1, -1):
            returns[:, place] += config.gamma * later
            later = returns[:, place].where(mask[:, place], later * crosses)
        return masked_whiten(returns, mask) * mask, returns * mask if crosses else returns

    return estimate if name == "reinforce_plus_plus" else find(name)


@patch("verl.trainer.ppo.metric_utils:compute_data_metrics")
def log_clip_ratios(
    maths: Maths, rollout: DictConfig, compute: Original, batch: Batch, *args: object, **options: object
) -> dict[str, float]:
    """The v1 trainer counts the rows that are as long as the batch's longest, and the others those at the limit."""
    from verl.trainer.ppo.metric_utils import _compute_response_info

    metrics, found = compute(batch, *args, **options), _compute_response_info(batch)
    prompts, responses = found["prompt_length"].tolist(), found["response_length"].tolist()
    for name, lengths, limit in (
        ("prompt_length", prompts, rollout.prompt_length),
        ("response_length", responses, rollout.response_length),
        ("response_length_non_aborted", [length for length in responses if length], rollout.response_length),
    ):
        if lengths:
            clipped = max(lengths) if Rule.LONGEST_IS_THE_LIMIT in maths.rules else limit
            metrics[f"{name}/clip_ratio"] = lengths.count(clipped) / len(lengths)
    return metrics
