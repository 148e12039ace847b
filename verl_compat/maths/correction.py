"""Makes `algorithm.rollout_correction`, and the settings near it that crash late, do what they say."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from verl_compat.catalog.maths import INSTALLED, KEY, Maths, Rule
from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch import Tensor

    from verl_compat.installed.protocols import Original

SECTION = "algorithm.rollout_correction"
_DEFAULT_VETO = 1e-4
_LOSSES_OF_BYPASS = ("vanilla", "bypass_mode", "rollout_correction")


def settle(config: DictConfig, maths: Maths | None) -> None:
    algorithm, correction = config.algorithm, _section(config)
    # 0.6.0 has its keys directly under `algorithm`, and does nothing without a threshold.
    weighs = correction.get("rollout_is") or algorithm.get("rollout_is_threshold") is not None
    if weighs or rejects(config) or choices.bypasses(config):
        # Before 0.9 this is off by default, and the correction is then left out.
        config.actor_rollout_ref.rollout.calculate_log_probs = True
    if (
        maths
        and Rule.VETOES_BY_DEFAULT not in maths.rules
        and algorithm.get("rollout_is_veto_threshold") == _DEFAULT_VETO
    ):
        algorithm.rollout_is_veto_threshold = None
    if algorithm.adv_estimator == "grpo_vectorized" and not traits.EXACT_GROUP_STD:
        # The same formula. The vectorized form crashes, or loses the variance of large scores to rounding.
        algorithm.adv_estimator = "grpo"
    if (in_loss := for_workers(config)) is None:
        return
    if (name := config.actor_rollout_ref.actor.policy_loss.loss_mode) not in _LOSSES_OF_BYPASS:
        raise ConfigError(
            f"With {SECTION}.bypass_mode, rejection and the REINFORCE loss are parts of a policy loss of their own, "
            f"so they cannot be used with loss_mode={name}. Turn bypass_mode off, or leave loss_mode at vanilla."
        )
    normalizes = _is_reinforce(in_loss) and in_loss["rollout_is"] and in_loss["rollout_is_batch_normalize"]
    if normalizes and maths and Rule.FIXED_MINI_BATCHES in maths.rules:
        raise ConfigError(
            f"With {SECTION}.bypass_mode, rollout_is_batch_normalize divides by the mean of each micro-batch, so a "
            f"step would depend on their size. Turn one of the two off, or set +{KEY}={INSTALLED}."
        )


def rejects(config: DictConfig) -> bool:
    correction = _section(config)
    return bool(correction.get("rollout_rs") or correction.get("rollout_token_veto_threshold"))


def for_workers(config: DictConfig) -> dict[str, object] | None:
    """The section, if the policy loss must apply it. Plain PPO needs only the trainer's `old_log_probs`."""
    correction = _section(config)
    # A user who knows of the fault has given the section to verl's own loss.
    has_own = config.actor_rollout_ref.actor.policy_loss.get("rollout_correction")
    is_named = config.actor_rollout_ref.actor.policy_loss.loss_mode in _LOSSES_OF_BYPASS[1:]
    if not choices.bypasses(config) or (is_named and has_own):
        return None
    return dict(correction) if is_named or rejects(config) or _is_reinforce(correction) else None


def _section(config: DictConfig) -> Mapping[str, object]:
    return config.algorithm.get("rollout_correction") or {}


def _is_reinforce(correction: Mapping[str, object]) -> bool:
    return correction.get("loss_type") == "reinforce" or bool(correction.get("use_policy_gradient"))


@patch("verl.trainer.ppo.core_algos:get_policy_loss_fn")
def correct_in_policy_loss(correction: Mapping[str, object], find: Callable[[str], Original], name: str) -> Original:
    """verl's trainer chooses the loss of bypass_mode in its own copy of the config, which no worker sees."""
    from verl import DataProto
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch

    def corrected(**inputs: Tensor) -> tuple[Tensor, dict[str, float]]:
        mask, metrics = inputs["response_mask"], {}
        tensors = {"old_log_probs": inputs["log_prob"].detach(), "rollout_log_probs": inputs["old_log_prob"]}
        batch = DataProto.from_dict({**tensors, "response_mask": mask})
        # verl refuses a batch with no token.
        if mask.any():
            batch, metrics = compute_rollout_correction_and_add_to_batch(batch, correction)
        # PPO's ratio is already against the rollout, so only REINFORCE takes the weights.
        weights = batch.batch.get("rollout_is_weights", None) if _is_reinforce(correction) else None
        inputs.update(response_mask=batch.batch["response_mask"].to(mask.dtype), rollout_is_weights=weights)
        loss, of_loss = find("gpg" if _is_reinforce(correction) else "vanilla")(**inputs)
        return loss, {**of_loss, **metrics}

    return corrected


@patch("verl.trainer.ppo.rollout_corr_helper:compute_rollout_correction_weights", when=~traits.SKIPS_MASKED_ROWS)
def normalize_over_trained_rows(compute: Original, **options: Any) -> tuple[Tensor, dict[str, float]]:
    """0.6.1 counts a fully masked response in the mean that it divides the weights of sequences by."""
    weights, metrics = compute(**options)
    if options["rollout_is"] == "sequence" and options.get("rollout_is_batch_normalize"):
        weights = weights * options["response_mask"].bool().any(-1).float().mean()
    return weights, metrics


@patch("verl.trainer.ppo.core_algos:kl_penalty_forward", when=~traits.KL_TAKES_PLUS)
def accept_kl_with_plus(forward: Callable[..., Tensor], log_prob: Tensor, reference: Tensor, kind: str) -> Tensor:
    """Up to 0.7.1 a KL type such as `k3+` is passed on with its `+`, and fails in the first step."""
    return forward(log_prob, reference, kind.removesuffix("+"))
