"""Dynamic sampling: which groups a step keeps, and how many prompts each round of sampling takes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from verl_compat.errors import AlgorithmError, ConfigError
from verl_compat.job_config.algorithm import BATCHES_PER_ROUND, FILTER, filters_by_metric

if TYPE_CHECKING:
    from verl_compat.installed.protocols import Batch

#: The names that verl and its DAPO recipe have for a response's score.
_SCORE_NAMES = ("reward", "seq_reward", "seq_final_reward")
# With no cap, so many whole rounds, and a whole pass over the data, may go by with no group kept.
_PATIENCE = 10


class GroupFilter:
    """Drops the groups that teach nothing, and samples until a step is full.

    A step learns nothing from earlier ones, so a resumed job samples the prompts that an unbroken one would.
    """

    def __init__(self, config: DictConfig) -> None:
        self.size = config.data.train_batch_size
        self.cap = OmegaConf.select(config, f"{FILTER}.max_num_gen_batches") or 0
        self.metric = OmegaConf.select(config, f"{FILTER}.metric") if filters_by_metric(config) else None
        #: The prompts of a step's first round, and the most of any other.
        self.whole_round: int = self.size * OmegaConf.select(config, BATCHES_PER_ROUND, default=1)
        # Most of verl's loops give each agent loop worker the same number of responses.
        rollout = config.actor_rollout_ref.rollout
        self._multiple = rollout.agent.num_workers // math.gcd(rollout.agent.num_workers, rollout.n)

    def fill(
        self, sample: Callable[[int], Batch], keep_group: Callable[[Batch], bool], batches_per_epoch: int
    ) -> tuple[set[str], dict[str, float]]:
        """`sample` gives the scored responses to so many new prompts. Returns the uids to train on, and metrics."""
        kept: list[str] = []
        seen = drawn = last_find = 0
        prompts, patience = self.whole_round, max(_PATIENCE * self.whole_round, batches_per_epoch * self.size)
        for rounds in itertools.count(1):
            batch, groups = sample(prompts), defaultdict(list)
            for row, uid in enumerate(batch.non_tensor_batch["uid"]):
                groups[uid].append(row)
            seen, drawn = seen + len(groups), drawn + prompts
            for uid, rows in groups.items():
                if self._varies(group := batch.select_idxs(rows)) and keep_group(group):
                    kept.append(uid)
                    last_find = drawn
            if len(kept) >= self.size:
                break
            if drawn >= (self.cap * self.whole_round if self.cap > 0 else last_find + patience):
                raise AlgorithmError(
                    f"After {rounds} rounds of sampling, keep_group and {FILTER} have kept {len(kept)} of {seen} "
                    f"groups, and a step needs {self.size}. The prompts may be too easy or too hard. To try longer, "
                    f"set {FILTER}.max_num_gen_batches above {drawn // self.whole_round}."
                )
            prompts = self._refill(self.size - len(kept), len(kept) / drawn)
        return set(kept[: self.size]), {"train/num_gen_batches": rounds, "train/kept_groups_ratio": len(kept) / seen}

    def _refill(self, missing: int, kept_share: float) -> int:
        """Each round waits for its longest response, so two standard deviations more make another one rare."""
        if not kept_share:
            return self.whole_round
        prompts = (missing + 2 * math.sqrt(missing * (1 - kept_share))) / kept_share
        return min(math.ceil(prompts / self._multiple) * self._multiple, self.whole_round)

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
