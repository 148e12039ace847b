"""The user's functions and data for one run: checked in the driver, and put to work in the job's actor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from verl_compat.adapter_paths import refuse_shared_gpus
from verl_compat.agent_loop import tool_calls
from verl_compat.algorithms.functions import BatchReward
from verl_compat.algorithms.registry import chosen_advantage, chosen_policy_loss
from verl_compat.cluster import shipping
from verl_compat.installed.choices import Mode
from verl_compat.job_config.algorithm import filters_by_metric
from verl_compat.reward import checks, function
from verl_compat.trainer.base import Trainer, overrides
from verl_compat.trainer.data import Data
from verl_compat.trainer.group_filter import GroupFilter

if TYPE_CHECKING:
    from verl import DataProto


class Algorithm:
    def __init__(
        self,
        config: DictConfig,
        mode: Mode,
        trainer: type | Trainer,
        *,
        reward: Callable[..., object] | None = None,
        batch_reward: Callable[[DataProto], object] | None = None,
        **data: object,
    ) -> None:
        for name, given in (("reward", reward), ("batch_reward", batch_reward)):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be callable, not {given!r}.")
        if not overrides(trainer, "gpu_lock"):
            refuse_shared_gpus()
        checks.check_function_beside_model(config, mode, reward)
        if only_batch_reward := batch_reward is not None and reward is None and not checks.has_source(config):
            # verl would look for a scorer of its own for each response's data source.
            reward = _unscored
        self._reward = None if reward is None else shipping.pickled(reward)
        self.batch_reward = None if batch_reward is None else BatchReward(batch_reward)
        filters = filters_by_metric(config) or overrides(trainer, "keep_group")
        self.group_filter = GroupFilter(config) if filters else None
        self.data = Data(config, mode, needs_answers=not only_batch_reward, **data)
        self.advantage, self.policy_loss = chosen_advantage(config), chosen_policy_loss(config)
        self.has_tools = bool(tool_calls.schemas_of(config))
        readers = (self.group_filter, self.batch_reward, self.advantage, data.get("sampler"))
        #: Whether a function of the user's gets the batch, which must then have the dataset's columns.
        self.reads_batch = overrides(trainer, "on_batch") or any(reader is not None for reader in readers)

    def start(self, config: DictConfig, reward_key: str) -> None:
        """In the job's actor. The config can name the reward only now, by its key in Ray's store."""
        if self._reward is not None:
            shipping.write(reward_key, self._reward)
            function.point_config_at(config, reward_key)


def _unscored(**_: object) -> float:
    return 0.0
