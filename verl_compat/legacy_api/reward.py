"""Rewards that the trainer computes, for a whole batch at a time."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo import reward as installed
from verl.utils.import_utils import load_extern_object
from verl.workers.reward_manager import get_reward_manager_cls

from verl_compat.legacy_api import older_config
from verl_compat.reward import contract, sandbox

if TYPE_CHECKING:
    from torch import Tensor
    from verl import DataProto

    from verl_compat.installed.protocols import Original


def load_reward_manager(config: DictConfig, tokenizer: object, num_examine: int, **reward_kwargs: object) -> Original:
    # The installed verl chooses the scoring function: the config's own, the sandbox, or the built-in one.
    plain = copy.deepcopy(older_config.translated(config))
    plain.reward.reward_manager.update(source="register", name="naive")
    reward_kwargs.update(
        tokenizer=tokenizer, compute_score=installed.load_reward_manager(plain, tokenizer).compute_score
    )
    manager = _manager_class(config)
    if hasattr(manager, "run_single"):
        sandbox.use_here(plain)
        return manager(config=older_config.translated(config), **reward_kwargs)
    scorer = manager(num_examine=num_examine, reward_fn_key=config.data.reward_fn_key, **reward_kwargs)
    # A manager of the program's own may call its function in any way. Its scores are checked before the update.
    package, _, name = manager.__call__.__module__.rpartition(".")
    if package == "verl.workers.reward_manager" and name in contract.MANAGERS:
        contract.hold_manager(scorer)
    elif package == "verl.workers.reward_manager" and name == "batch":
        contract.hold_batch_manager(scorer)
    sandbox.use_in_manager(scorer, plain)
    return scorer


def _manager_class(config: DictConfig) -> type:
    # Only 0.7.0 has this section.
    chosen = OmegaConf.select(config, "reward_manager") or {}
    if chosen.get("source") == "importlib":
        return load_extern_object(chosen["module"].path, chosen["name"])
    return get_reward_manager_cls(chosen.get("name") or config.reward_model.get("reward_manager", "naive"))


def compute_reward(data: DataProto, reward_fn: Original) -> tuple[Tensor, dict[str, object]]:
    """The scores of each token, and the reward's other columns."""
    try:
        inspect.signature(reward_fn).bind(data, return_dict=True)
    except TypeError:
        return reward_fn(data), {}
    result = reward_fn(data, return_dict=True)
    if isinstance(result, Mapping):
        return result["reward_tensor"], result.get("reward_extra_info", {})
    return result, {}


def _in_a_task(
    data: DataProto, config: Any = None, tokenizer: object = None, reward_fn: Original | None = None
) -> tuple[Tensor, dict[str, object]]:
    if reward_fn is None:
        reward_fn = load_reward_manager(config, tokenizer, 0, **config.reward_model.get("reward_kwargs", {}))
    return compute_reward(data, reward_fn)


compute_reward_async = ray.remote(num_cpus=1)(_in_a_task)
