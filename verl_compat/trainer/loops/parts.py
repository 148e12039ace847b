"""What the loops share: the arguments of verl's trainers, scoring, ReMax's baseline and the tracker's end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from omegaconf import DictConfig
from verl.trainer.ppo.utils import need_critic
from verl.utils.config import validate_config

from verl_compat.agent_loop import in_verl, prompts as agent_loop_prompts
from verl_compat.installed import choices, lookup, traits
from verl_compat.installed.patching import patch
from verl_compat.reward import built_in, legacy, reward_loop

if TYPE_CHECKING:
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

    from verl_compat.installed.protocols import Batch, Original


def validate(config: DictConfig) -> None:
    validate_config(
        config=config,
        use_reference_policy=choices.needs_reference_policy(config),
        use_critic=need_critic(config),
    )


def data_and_rewards(config: DictConfig) -> dict[str, Any]:
    """The arguments of RayPPOTrainer other than its roles and pools."""
    tokenizer, processor = choices.tokenizer_and_processor(config)
    arguments = {"config": config, "tokenizer": tokenizer, "processor": processor}
    for split in ("train", "val"):
        limit = f"{split}_max_samples"
        arguments[f"{split}_dataset"] = lookup.load_stable("create_rl_dataset")(
            config.data[f"{split}_files"],
            config.data,
            tokenizer,
            processor,
            is_train=split == "train",
            **({"max_samples": config.data[limit]} if limit in config.data else {}),
        )
    if traits.TRAINER_TAKES_REWARD:
        built_in.match_here(config)
        arguments["reward_fn"] = legacy.manager(config, tokenizer)
        arguments["val_reward_fn"] = legacy.manager(config, tokenizer, validation=True)
    return arguments


def prepare_scoring(native: RayPPOTrainer) -> None:
    """`native` is the trainer or the rollouter. Up to 0.7.0 the agent loop manager wakes the model by itself."""
    config = native.config
    if choices.has_reward_section(config):
        reward_loop.fix(native.reward_loop_manager, config)
    if choices.uses_servers(config):
        manager = getattr(native, "agent_loop_manager", None) or native.async_rollout_manager
        agent_loop_prompts.hold_agent_loops(manager.agent_loop_workers, config)


def score_responses(batch_reward: Callable[[Batch], None], columns: Mapping[str, object], responses: Batch) -> None:
    """The function sees the prompts' `columns` too. verl joins those with the responses later."""
    borrowed = columns.keys() - responses.non_tensor_batch.keys()
    responses.non_tensor_batch.update({name: columns[name] for name in borrowed})
    batch_reward(responses)
    for name in borrowed - set(responses.meta_info["reward_extra_keys"]):
        del responses.non_tensor_batch[name]


@contextmanager
def closing_tracker(native: RayPPOTrainer) -> Iterator[None]:
    """The actor is killed after the run, which would leave trackers such as wandb unfinished."""
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        tracker = getattr(native, "logger", None)
        if hasattr(tracker, "finish"):
            native.logger.finish(exit_code=exit_code)
        elif tracker is not None:
            # Older trackers finish only when they are dropped, which an exception's frames can put off.
            tracker.__del__()
            tracker.logger = {}


@dataclass
class _Baseline:
    """Where ReMax is within a step."""

    samples_per_prompt: int
    is_next: bool = False
    sampled_rows: int = 0


def use_greedy_baseline(trainer: RayPPOTrainer) -> None:
    manager, baseline = trainer.async_rollout_manager, _Baseline(trainer.config.actor_rollout_ref.rollout.n)
    in_verl.allow_greedy_rows(manager.agent_loop_workers)
    _generate_baseline.on(manager, baseline)
    if not trainer.rollout_on_own_gpus and (syncer := getattr(trainer, "checkpoint_manager", None)) is not None:
        _stay_awake_for_baseline.on(syncer, baseline)


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopManager.generate_sequences", when=~traits.GREEDY_ROWS)
def _generate_baseline(baseline: _Baseline, generate: Original, prompts: Batch) -> Batch:
    """verl asks agent loops for ReMax's greedy baseline in a way that they do not read."""
    if prompts.meta_info.get("validate"):
        return generate(prompts)
    baseline.is_next = prompts.meta_info.get("do_sample", True)
    if baseline.is_next:
        baseline.sampled_rows = len(prompts)
        return generate(prompts)
    if len(prompts) == baseline.sampled_rows:
        # 0.6.0 repeats the baseline's prompts too, and then fails to join them with the batch.
        prompts = prompts[:: baseline.samples_per_prompt]
    columns = set(prompts.non_tensor_batch)
    prompts.non_tensor_batch[in_verl.SAMPLE_COLUMN] = np.zeros(len(prompts), dtype=bool)
    greedy = generate(prompts)
    # verl joins the baseline with the batch, where these would clash with the sampled responses' own.
    greedy.non_tensor_batch = {key: rows for key, rows in greedy.non_tensor_batch.items() if key in columns}
    greedy.meta_info = {}
    return greedy


@patch("verl.checkpoint_engine.base:CheckpointEngineManager.sleep_replicas", when=~traits.GREEDY_ROWS)
def _stay_awake_for_baseline(baseline: _Baseline, sleep: Original) -> object:
    """verl 0.7.1 puts the servers to sleep before ReMax's baseline, as well as after it."""
    return None if baseline.is_next else sleep()
