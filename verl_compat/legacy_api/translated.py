"""verl's own functions, called with the translation of each part of the older config that they are given."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from verl.utils import config as verl_config

from verl_compat.installed import lookup
from verl_compat.legacy_api import older_config
from verl_compat.reward import reward_loop

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl.experimental.reward_loop import RewardLoopManager as VerlManager


def _translating(path: str) -> Callable[..., object]:
    def call(*args: object, **options: object) -> object:
        return lookup.load(path)(*map(_as_installed, args), **{k: _as_installed(v) for k, v in options.items()})

    call.__name__ = call.__qualname__ = path.partition(":")[2]
    return call


def _as_installed(value: Any) -> Any:
    return older_config.translated(value) if older_config.is_older(value) else value


validate_config = _translating("verl.utils.config:validate_config")
get_custom_reward_fn = _translating("verl.trainer.ppo.reward:get_custom_reward_fn")
compute_rollout_correction_and_add_to_batch = _translating(
    "verl.trainer.ppo.rollout_corr_helper:compute_rollout_correction_and_add_to_batch"
)


def omega_conf_to_dataclass(config: DictConfig, dataclass_type: type | None = None) -> object:
    named = config.get("_target_", "") if older_config.is_older(config) else ""
    is_verl = (dataclass_type.__module__ if dataclass_type else named).startswith("verl.")
    return verl_config.omega_conf_to_dataclass(_as_installed(config) if is_verl else config, dataclass_type)


def RewardLoopManager(config: DictConfig, rm_resource_pool: object = None) -> VerlManager:
    from verl.experimental import reward_loop as installed

    config = copy.deepcopy(_as_installed(config))
    manager = installed.RewardLoopManager(config=config, rm_resource_pool=rm_resource_pool)
    reward_loop.fix(manager, config)
    return manager
