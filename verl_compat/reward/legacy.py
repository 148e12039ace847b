"""Scoring a whole batch after generation, up to 0.7.0: by a reward model in a worker, or by a reward manager."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from verl_compat.installed import choices
from verl_compat.reward import contract, sandbox

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from transformers import PreTrainedTokenizerBase

    from verl_compat.installed.protocols import Batch


def model_is_worker(config: DictConfig) -> bool:
    """Whether a reward model runs in a training worker, and not behind an inference server."""
    return not choices.has_reward_section(config) and not config.reward_model.get("use_reward_loop", False)


def keep_from_agent_loops(config: DictConfig) -> None:
    """Once a reward worker has its pool. From 0.6.1 the agent loop manager would start the model a second time."""
    model = choices.reward_model_section(config)[1]
    # On 0.6 a `rollout` section is the user's own, and asks for those servers.
    if model.enable and model_is_worker(config) and ("rollout" not in model or "use_reward_loop" in model):
        model.enable_resource_pool = False


def manager(config: DictConfig, tokenizer: PreTrainedTokenizerBase, *, validation: bool = False) -> contract.Manager:
    from verl.trainer.ppo.reward import load_reward_manager

    options = config.reward_model.get("reward_kwargs", {})
    scorer = load_reward_manager(config, tokenizer, num_examine=int(validation), **options)
    if choices.reward_manager_name(config) in contract.MANAGERS:
        contract.hold_manager(scorer)
    elif choices.reward_manager_name(config) == "batch":
        contract.hold_batch_manager(scorer)
    sandbox.use_in_manager(scorer, config)
    return scorer


def in_this_process(config: DictConfig) -> Callable[[Batch], Batch]:
    from verl import DataProto
    from verl.trainer.ppo.reward import compute_reward

    scorer = manager(config, choices.tokenizer_and_processor(config)[0])

    def score(batch: Batch) -> Batch:
        scores, extra = compute_reward(batch, scorer)
        return DataProto.from_dict({"rm_scores": scores}, dict(extra))

    return score
