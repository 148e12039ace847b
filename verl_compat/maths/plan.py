"""How a set of maths trains one role of a job, and whether the installed workers do that by themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from verl_compat.catalog.maths import Maths, Rule
from verl_compat.installed import choices
from verl_compat.maths import choice

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch import Tensor


NORM_MODE = "seq-mean-token-sum-norm"
PICKING_LOSSES = ("kl_cov", "clip_cov")
#: verl's losses that leave their mean to `agg_loss`, and tell it the size of the mini-batch.
_AGGREGATED = (*PICKING_LOSSES, "vanilla", "gspo", "gpg", "sapo", "cispo", "dro", "dppo_tv", "dppo_kl", "bypass_mode")


@dataclass(frozen=True)
class Plan:
    maths: Maths
    role: str
    megatron: bool
    loss_name: str
    #: The divisor of `NORM_MODE`. None for the longest response of the micro-batch.
    norm: float | None
    shuffle_seed: int | None
    reuses_log_probs: bool

    @property
    def over_whole_batch(self) -> bool:
        rule = Rule.WHOLE_BATCH_POLICY_LOSS if self.role == "actor" else Rule.WHOLE_BATCH_VALUE_LOSS
        return rule in self.maths.rules

    @property
    def has_engine_workers(self) -> bool:
        return Rule.WHOLE_BATCH_POLICY_LOSS in self.maths.rules

    @property
    def picks_tokens(self) -> bool:
        return self.loss_name in PICKING_LOSSES and Rule.PICKS_BY_MINI_BATCH in self.maths.rules


def section_of(config: DictConfig, role: str) -> DictConfig:
    return config.actor_rollout_ref.actor if role == "actor" else config.critic


def trained_roles(config: DictConfig) -> list[str]:
    return ["actor", "critic"] if choices.needs_critic(config) else ["actor"]


def plan_for(config: DictConfig, maths: Maths, role: str) -> Plan:
    section = section_of(config, role)
    megatron = section.strategy == "megatron"
    limit = None if Rule.LONGEST_IS_THE_LIMIT in maths.rules else config.actor_rollout_ref.rollout.response_length
    shuffles = section.shuffle and Rule.SHUFFLES_MINI_BATCHES in maths.rules
    return Plan(
        maths,
        role,
        megatron,
        loss_name=section.policy_loss.loss_mode if role == "actor" else "",
        norm=section.get("loss_scale_factor") or limit,
        shuffle_seed=section.get("data_loader_seed", 42) if shuffles else None,
        reuses_log_probs=Rule.REUSES_LOG_PROBS in maths.rules and not megatron and not choices.bypasses(config),
    )


def gspo_mode(maths: Maths, mode: str) -> str:
    """`token-mean` is the default of `loss_agg_mode`, and not the mean that GSPO is defined with."""
    is_other = mode != "token-mean" and Rule.GSPO_READS_OTHER_MODES in maths.rules
    return mode if is_other or Rule.GSPO_READS_AGG_MODE in maths.rules else "seq-mean-token-mean"


def differing_rules(config: DictConfig, plan: Plan, *, aggregates: bool = False) -> set[Rule]:
    """The rules that bear on this role's losses, and that the installed workers do not share with the plan.

    `aggregates` says that the policy loss is known to leave its mean to `agg_loss`.
    """
    section, own = section_of(config, plan.role), choice.installed()
    is_actor, mode = plan.role == "actor", section.loss_agg_mode
    whole_batch = Rule.WHOLE_BATCH_POLICY_LOSS if is_actor else Rule.WHOLE_BATCH_VALUE_LOSS
    if not choice.has_default_workers(config):
        return {whole_batch}
    bears = {
        whole_batch: True,
        Rule.SUMMED_VALUE_LOSS: not is_actor,
        Rule.LOGS_MEAN_SHARE: not plan.megatron,
        Rule.LOGS_SUM_OF_STEPS: not plan.megatron,
        Rule.BALANCES_WORKLOADS: section.use_dynamic_bsz and not plan.over_whole_batch,
        Rule.COUNTS_MASKED_RESPONSES: mode != "token-mean" or plan.loss_name == "gspo",
        Rule.NORM_IS_MEAN_OF_RESPONSES: mode == NORM_MODE,
        Rule.LONGEST_IS_THE_LIMIT: mode == NORM_MODE and not section.get("loss_scale_factor"),
        Rule.WEIGHS_OWN_MEANS: is_actor and plan.loss_name not in _AGGREGATED and not aggregates,
        Rule.PICKS_BY_MINI_BATCH: plan.loss_name in PICKING_LOSSES,
    }
    rules = {rule for rule in plan.maths.rules ^ own.rules if bears.get(rule)}
    if plan.loss_name == "gspo" and gspo_mode(plan.maths, mode) != gspo_mode(own, mode):
        rules.add(Rule.GSPO_READS_AGG_MODE)
    if mode == NORM_MODE and plan.norm is None and not section.use_dynamic_bsz:
        # Of the installed trainers, only v1 gives its workers responses with no padding.
        rules.add(Rule.LONGEST_IS_THE_LIMIT)
    return rules


class Totals(NamedTuple):
    """Of a mini-batch, as the mean over its data-parallel ranks, since the ranks' gradients are averaged."""

    responses: float
    tokens: float
    ranks: int


def aggregate(
    losses: Tensor, mask: Tensor, mode: str, maths: Maths, norm: float | None, whole: Totals | None = None
) -> Tensor:
    """The mean of these responses, or with `whole` their share of that mini-batch's mean."""
    mask = mask.bool()
    sums, counts = losses.float().masked_fill(~mask, 0).sum(-1), mask.sum(-1)
    if mode == "token-mean":
        return sums.sum() / (max(whole.tokens, 1e-8) if whole else counts.sum().clamp(min=1))
    if mode == "token-sum":
        return sums.sum() * (whole.ranks if whole else 1)
    if whole or Rule.COUNTS_MASKED_RESPONSES in maths.rules:
        responses = whole.responses if whole else len(mask)
    else:
        responses = counts.count_nonzero().clamp(min=1)
    if mode == "seq-mean-token-mean":
        return (sums / counts.clamp(min=1)).sum() / responses
    if mode == "seq-mean-token-sum":
        return sums.sum() / responses
    if mode == NORM_MODE:
        longest = mask.any(0).cumsum(0).argmax() + 1
        return sums.sum() / (norm or longest) / (responses if Rule.NORM_IS_MEAN_OF_RESPONSES in maths.rules else 1)
    raise ValueError(f"There is no loss_agg_mode {mode!r}.")
