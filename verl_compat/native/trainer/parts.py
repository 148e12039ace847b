"""What verl's trainers are built from, made as the installed release's own entry point makes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.utils import need_critic
from verl.utils.config import validate_config

from verl_compat.native import (
    choices,
    lookup,
    prompts,
    traits,
)
from verl_compat.native.reward import built_in, contract, legacy as legacy_reward, reward_loop

#: The released name.
tokenizer_and_processor = choices.tokenizer_and_processor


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
        arguments["reward_fn"] = legacy_reward.manager(config, tokenizer)
        arguments["val_reward_fn"] = legacy_reward.manager(config, tokenizer, validation=True)
    return arguments


def mend_reward_model(native: Any) -> None:
    """`native` is the trainer or the rollouter. Up to 0.7.0 the agent loop manager wakes the model by itself."""
    config = native.config
    if choices.has_reward_section(config):
        reward_loop.mend(native.reward_loop_manager, config)
    if choices.uses_servers(config):
        manager = getattr(native, "agent_loop_manager", None) or native.async_rollout_manager
        contract.hold_workers(manager.agent_loop_workers, choices.reward_manager_name(config))
        prompts.hold_agent_loops(manager.agent_loop_workers, config)


def score_replies(batch_reward: Any, columns: dict[str, Any], replies: Any) -> None:
    """The function sees the prompts' `columns` too. verl joins those with the replies later."""
    borrowed = columns.keys() - replies.non_tensor_batch.keys()
    replies.non_tensor_batch.update({name: columns[name] for name in borrowed})
    batch_reward(replies)
    for name in borrowed - set(replies.meta_info["reward_extra_keys"]):
        del replies.non_tensor_batch[name]


@contextmanager
def closing_tracker(native: Any) -> Iterator[None]:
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
