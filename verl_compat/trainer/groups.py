"""Dynamic sampling: which prompts' replies are kept, and when a step has enough of them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.errors import AlgorithmError, ConfigError

KEY = "algorithm.filter_groups"
#: The names that verl and its DAPO recipe have for a reply's score.
_SCORE_NAMES = ("reward", "seq_reward", "seq_final_reward")
# With no cap, so many rounds, and a whole pass over the data, may go by with no group kept.
_PATIENCE = 10


class GroupFilter:
    """Reads the job's settings, and sets `data.gen_batch_size` so that verl's loader gives one training batch."""

    def __init__(self, config: DictConfig) -> None:
        self.size = config.data.train_batch_size
        self.cap = OmegaConf.select(config, f"{KEY}.max_num_gen_batches") or 0
        self.metric = OmegaConf.select(config, f"{KEY}.metric") if is_on(config) else None
        if is_on(config) and not self.metric:
            raise ConfigError(f"Set {KEY}.metric to seq_reward, or to an entry of the reward's dict, such as acc.")
        if self.metric == "seq_final_reward" and config.algorithm.use_kl_in_reward:
            raise ConfigError(f"Groups are filtered before the KL penalty is known. Set {KEY}.metric=seq_reward.")
        prompts = config.data.get("gen_batch_size") or self.size
        #: The loader's batches in one round of sampling.
        self.batches_per_round, rest = divmod(prompts, self.size)
        if rest:
            raise ConfigError(
                f"data.gen_batch_size ({prompts}) must be a multiple of data.train_batch_size ({self.size})."
            )
        if "gen_batch_size" in config.data:
            config.data.gen_batch_size = self.size

    def fill(
        self, sample: Callable[[], Any], keep_group: Callable[[Any], bool], batches_per_epoch: int
    ) -> tuple[set[Any], dict[str, float]]:
        """Calls `sample` for scored replies until the step is full. Returns the uids to train on, and metrics."""
        kept: list[Any] = []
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
                    f"After {rounds} rounds of sampling, keep_group and {KEY} have kept {len(kept)} of {seen} "
                    f"groups, and a step needs {self.size}. The prompts may be too easy or too hard. To try longer, "
                    f"set {KEY}.max_num_gen_batches above {rounds}."
                )
        return set(kept[: self.size]), {"train/num_gen_batches": rounds, "train/kept_groups_ratio": len(kept) / seen}

    def _varies(self, group: Any) -> bool:
        """A group whose replies all do equally well teaches nothing."""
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
            f"{KEY}.metric is {self.metric!r}, and the reward's dict has no such entry. It has {entries}."
        )


def is_on(config: DictConfig) -> bool:
    return bool(OmegaConf.select(config, f"{KEY}.enable"))
