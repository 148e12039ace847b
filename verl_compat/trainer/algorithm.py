"""The user's functions and data for one run: checked in the driver, and put to work in the job's actor."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from verl_compat.adapter_paths import refuse_shared_gpus
from verl_compat.algorithms.functions import BatchReward
from verl_compat.algorithms.registry import chosen_advantage, chosen_policy_loss
from verl_compat.cluster import shipping
from verl_compat.errors import AlgorithmError, ConfigError
from verl_compat.installed.choices import Mode
from verl_compat.job_config.algorithm import BATCHES_PER_ROUND, FILTER, filters_by_metric
from verl_compat.reward import checks, function
from verl_compat.trainer.base import Trainer, overrides
from verl_compat.trainer.data import Data

if TYPE_CHECKING:
    from verl import DataProto

    from verl_compat.installed.protocols import Batch

#: The names that verl and its DAPO recipe have for a response's score.
_SCORE_NAMES = ("reward", "seq_reward", "seq_final_reward")
# With no cap, so many rounds, and a whole pass over the data, may go by with no group kept.
_PATIENCE = 10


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


class GroupFilter:
    """Dynamic sampling: drops the groups that teach nothing, and samples until a step is full."""

    def __init__(self, config: DictConfig) -> None:
        self.size = config.data.train_batch_size
        self.cap = OmegaConf.select(config, f"{FILTER}.max_num_gen_batches") or 0
        self.metric = OmegaConf.select(config, f"{FILTER}.metric") if filters_by_metric(config) else None
        self.batches_per_round: int = OmegaConf.select(config, BATCHES_PER_ROUND, default=1)

    def fill(
        self, sample: Callable[[], Batch], keep_group: Callable[[Batch], bool], batches_per_epoch: int
    ) -> tuple[set[str], dict[str, float]]:
        """Calls `sample` for scored responses until the step is full. Returns the uids to train on, and metrics."""
        kept: list[str] = []
        seen = last_find = 0
        for rounds in itertools.count(1):
            batch, groups = sample(), defaultdict(list)
            for row, uid in enumerate(batch.non_tensor_batch["uid"]):
                groups[uid].append(row)
            seen += len(groups)
            for uid, rows in groups.items():
                if self._varies(group := batch.select_idxs(rows)) and keep_group(group):
                    kept.append(uid)
                    last_find = rounds
            if len(kept) >= self.size:
                break
            is_stuck = rounds - last_find >= max(_PATIENCE, batches_per_epoch / self.batches_per_round)
            if rounds >= self.cap if self.cap > 0 else is_stuck:
                raise AlgorithmError(
                    f"After {rounds} rounds of sampling, keep_group and {FILTER} have kept {len(kept)} of {seen} "
                    f"groups, and a step needs {self.size}. The prompts may be too easy or too hard. To try longer, "
                    f"set {FILTER}.max_num_gen_batches above {rounds}."
                )
        return set(kept[: self.size]), {"train/num_gen_batches": rounds, "train/kept_groups_ratio": len(kept) / seen}

    def _varies(self, group: Batch) -> bool:
        """A group whose responses all do equally well teaches nothing."""
        if self.metric is None or len(group) == 1:
            return True
        columns = group.non_tensor_batch
        # A reward that is a plain number is its own `acc` and `score`.
        is_number = set(group.meta_info.get("reward_extra_keys", ())) <= {"acc"}
        if self.metric in columns and self.metric not in _SCORE_NAMES:
            return len(set(columns[self.metric].tolist())) > 1
        if self.metric in _SCORE_NAMES or (is_number and self.metric in ("acc", "score")):
            return len(group.batch["rm_scores"].sum(-1).unique()) > 1
        entries = ", ".join(group.meta_info.get("reward_extra_keys", ())) or "none"
        raise ConfigError(
            f"{FILTER}.metric is {self.metric!r}, and the reward's dict has no such entry. It has {entries}."
        )
