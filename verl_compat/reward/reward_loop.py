"""verl's reward loop, whose workers score each response, and whose reward model runs on inference servers."""

from __future__ import annotations

from importlib import metadata
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from verl_compat.cluster import shipping
from verl_compat.installed import choices

if TYPE_CHECKING:
    from omegaconf import DictConfig


def streams(config: DictConfig) -> bool:
    """Whether the loop's workers score each response as it ends. Up to 0.7.0 the agent loops start their own."""
    model = choices.reward_model_section(config)[1]
    return choices.has_reward_section(config) and (not model.enable or model.enable_resource_pool)


def fix(manager: Any, config: DictConfig) -> None:
    """For a new RewardLoopManager."""
    if not choices.needs_reward_model(config):
        return
    model = manager.reward_model_manager
    if model.config.rollout.name == "vllm":
        shipping.in_each(manager.reward_loop_workers, _ask_for_raw_scores)
    if streams(config):
        # verl puts the model to sleep when it has built it, and wakes it only to score a whole batch.
        if model.config.rollout.free_cache_engine:
            model.wake_up()
        shipping.in_each(manager.reward_loop_workers, _add_extra_info)


def _ask_for_raw_scores(worker: Any) -> None:
    """verl's way to ask is newer than some vLLMs that it allows. Those would answer with probabilities."""
    if Version(metadata.version("vllm")) < Version("0.12"):
        post = worker._post_request
        worker._post_request = lambda payload, *args, **options: post(
            {"activation": False, **payload}, *args, **options
        )


def _add_extra_info(worker: Any) -> None:
    """Agent loops read these extra fields, and a model's bare score has none."""
    score = worker.compute_score_disrm

    async def compute_score_disrm(*args: Any, **options: Any) -> dict[str, Any]:
        return {"reward_extra_info": {}, **await score(*args, **options)}

    worker.compute_score_disrm = compute_score_disrm
