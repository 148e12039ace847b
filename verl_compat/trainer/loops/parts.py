"""What verl's trainers are built from, made as the installed release's own entry point makes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.utils import need_critic
from verl.utils.config import omega_conf_to_dataclass, validate_config

import verl_compat
from verl_compat import probes
from verl_compat.names.roles import reward_model_section
from verl_compat.native import patches


def validate(config: DictConfig) -> None:
    validate_config(
        config=config,
        use_reference_policy=verl_compat.need_reference_policy(config),
        use_critic=need_critic(config),
    )


def tokenizer_and_processor(config: DictConfig) -> tuple[Any, Any]:
    model = config.actor_rollout_ref.model
    if probes.exists("verl.trainer.main_ppo_v0"):
        loaded = omega_conf_to_dataclass(model)
        return loaded.tokenizer, loaded.processor

    from verl.utils import hf_processor, hf_tokenizer
    from verl.utils.fs import copy_to_local

    path = copy_to_local(model.path, use_shm=model.get("use_shm", False))
    trust = config.data.get("trust_remote_code", False)
    return hf_tokenizer(path, trust_remote_code=trust), hf_processor(path, trust_remote_code=trust, use_fast=True)


def data_and_rewards(config: DictConfig) -> dict[str, Any]:
    """The arguments of RayPPOTrainer other than its roles and pools."""
    tokenizer, processor = tokenizer_and_processor(config)
    arguments = {"config": config, "tokenizer": tokenizer, "processor": processor}
    for split in ("train", "val"):
        limit = f"{split}_max_samples"
        arguments[f"{split}_dataset"] = verl_compat.create_rl_dataset(
            config.data[f"{split}_files"],
            config.data,
            tokenizer,
            processor,
            is_train=split == "train",
            **({"max_samples": config.data[limit]} if limit in config.data else {}),
        )
    if probes.takes("verl.trainer.ppo.ray_trainer:RayPPOTrainer", "reward_fn"):
        from verl.trainer.ppo.reward import load_reward_manager

        options = config.reward_model.get("reward_kwargs", {})
        arguments["reward_fn"] = load_reward_manager(config, tokenizer, num_examine=0, **options)
        arguments["val_reward_fn"] = load_reward_manager(config, tokenizer, num_examine=1, **options)
    return arguments


def mend_reward_model(native: Any) -> None:
    """`native` is the trainer or the rollouter. Up to 0.7.0 the agent loop manager wakes the model by itself."""
    name, model = reward_model_section(native.config)
    if name != "reward_model" and model.enable:
        patches.ask_for_raw_scores(native.reward_loop_manager)
        if model.enable_resource_pool:
            patches.stream_from_reward_model(native.reward_loop_manager)


@contextmanager
def closing_tracker(native: Any) -> Iterator[None]:
    """The actor is killed after the run, which would leave trackers such as wandb unfinished."""
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        if hasattr(getattr(native, "logger", None), "finish"):
            native.logger.finish(exit_code=exit_code)
        # Older trackers finish when they are dropped.
        native.logger = None
