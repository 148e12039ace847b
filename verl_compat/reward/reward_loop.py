"""verl's reward loop, whose workers score each response, and whose reward model runs on inference servers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from verl_compat.cluster import shipping
from verl_compat.installed import choices
from verl_compat.installed.packages import older_than
from verl_compat.installed.patching import patch
from verl_compat.reward import sandbox

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl.experimental.reward_loop import RewardLoopManager

    from verl_compat.installed.protocols import Original


def streams(config: DictConfig) -> bool:
    """Whether the loop's workers score each response as it ends. Up to 0.7.0 the agent loops start their own."""
    model = choices.reward_model_section(config)[1]
    return choices.has_reward_section(config) and (not model.enable or model.enable_resource_pool)


def fix(manager: RewardLoopManager, config: DictConfig) -> None:
    """For a new RewardLoopManager. Under `verl-compat run` each one is fixed as it is built."""
    if vars(manager).get("_verl_compat_fixed"):
        return
    manager._verl_compat_fixed = True
    sandbox.use_in_scorers(manager.reward_loop_workers, config)
    if not choices.needs_reward_model(config):
        return
    model = manager.reward_model_manager
    rollout, streaming = model.config.rollout, streams(config)
    shipping.run_in(manager.reward_loop_workers, _patch_worker, asks_vllm=rollout.name == "vllm", streaming=streaming)
    if streaming and rollout.free_cache_engine:
        # verl puts the model to sleep when it has built it, and wakes it only to score a whole batch.
        model.wake_up()


def _patch_worker(worker: object, *, asks_vllm: bool, streaming: bool) -> None:
    if asks_vllm and older_than("vllm", 0, 12):
        _ask_for_raw_scores.on(worker)
    if streaming:
        _add_extra_info.on(worker)


@patch("verl.experimental.reward_loop.reward_loop:RewardLoopWorker._post_request")
def _ask_for_raw_scores(post: Original, payload: dict[str, object], *args: object, **options: object) -> object:
    """vLLM before 0.12 does not know verl's way to ask for scores, and would answer with probabilities."""
    return post({"activation": False, **payload}, *args, **options)


@patch("verl.experimental.reward_loop.reward_loop:RewardLoopWorker.compute_score_disrm")
async def _add_extra_info(score: Original, *args: object, **options: object) -> dict[str, object]:
    """Agent loops read `reward_extra_info`, which a reward model's score does not have."""
    return {"reward_extra_info": {}, **await score(*args, **options)}
