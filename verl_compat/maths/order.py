"""The order in which the chosen maths read the prompts, and deal the responses out to the ranks."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import Maths, Rule
from verl_compat.maths.choice import SHUFFLE_SEED
from verl_compat.maths.plan import section_of

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch.utils.data import Sampler

    from verl_compat.installed.protocols import WorkerGroup


def sampler(data: DictConfig, dataset: Sized, maths: Maths) -> Sampler:
    """For shuffled data."""
    import torch
    from torchdata.stateful_dataloader.sampler import RandomSampler

    generator = torch.Generator()
    seed = data.get("seed")
    if seed is not None or Rule.DEFAULT_SEED_IS_ONE in maths.rules:
        generator.manual_seed(1 if seed is None else seed)
    stateful = Rule.STATEFUL_SAMPLER in maths.rules
    return (RandomSampler if stateful else torch.utils.data.RandomSampler)(dataset, generator=generator)


def sizes(lengths: list[int], maths: Maths) -> list[int]:
    """What is balanced. verl's estimate of the work is that of a transformer of width 4096."""
    return [length * (6 * 4096 + length) for length in lengths] if Rule.BALANCES_WORKLOADS in maths.rules else lengths


def balance(lengths: list[int], group: WorkerGroup, maths: Maths) -> tuple[list[int], dict[str, float]]:
    """A release's order of the responses for the actor's worker `group`, and the `global_seqlen` metrics."""
    from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions, log_seqlen_unbalance

    if Rule.FIXED_MINI_BATCHES in maths.rules:
        return list(range(len(lengths))), {}  # `deal` needs them as they came.
    ranks = group.world_size if Rule.BALANCES_BY_WORLD_SIZE in maths.rules else _data_parallel_size(group)
    work = sizes(lengths, maths)
    parts = get_seqlen_balanced_partitions(work, k_partitions=ranks, equal_size=True)
    if Rule.LONG_RESPONSES_IN_THE_MIDDLE in maths.rules:
        rising = [sorted(part, key=work.__getitem__) for part in parts]
        parts = [[*part[::2], *reversed(part[1::2])] for part in rising]
    logged = work if Rule.LOGS_WORKLOADS in maths.rules else lengths
    return [row for part in parts for row in part], log_seqlen_unbalance(logged, parts, "global_seqlen")


def deal(
    lengths: list[int], groups: Mapping[str, WorkerGroup], config: DictConfig, maths: Maths, *, balanced: bool
) -> tuple[list[int], dict[str, float]]:
    """As `balance`, for `Rule.FIXED_MINI_BATCHES`. `groups` are the worker groups that train, by role.

    Each rank gets one slice of the batch, and cuts its mini-batches from that. In this order, they add up to the
    mini-batches that a single rank would cut from the batch as it came.
    """
    from omegaconf import OmegaConf
    from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions, log_seqlen_unbalance

    rows, work = list(range(len(lengths))), sizes(lengths, maths)
    if (seed := OmegaConf.select(config, SHUFFLE_SEED)) is not None:
        random.Random(seed).shuffle(rows)
    responses = config.actor_rollout_ref.rollout.n
    size = math.gcd(len(rows), *(section_of(config, role).ppo_mini_batch_size * responses for role in groups))
    role, group = next(iter(groups.items()))
    ranks = math.gcd(size, _data_parallel_size(group, role))
    parts: list[list[int]] = [[] for _ in range(ranks)]
    for start in range(0, len(rows), size):
        block, share = rows[start : start + size], size // ranks
        if balanced and ranks > 1:
            places = get_seqlen_balanced_partitions([work[row] for row in block], k_partitions=ranks, equal_size=True)
        else:
            places = [range(rank * share, (rank + 1) * share) for rank in range(ranks)]
        for part, of_rank in zip(parts, places, strict=True):
            part.extend(block[place] for place in of_rank)
    logged = log_seqlen_unbalance(lengths, parts, "global_seqlen") if balanced else {}
    return [row for part in parts for row in part], logged


def _data_parallel_size(group: WorkerGroup, role: str = "actor") -> int:
    # The engine critic names its ranks `train`.
    mesh = "train" if role == "critic" and hasattr(group, "train_mini_batch") else role
    if mesh not in group._dispatch_info:
        group._dispatch_info[mesh] = group._query_dispatch_info(mesh)
    return max(group._dispatch_info[mesh]) + 1
