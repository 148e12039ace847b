"""The order in which the chosen release reads the prompts, and deals the replies out to its ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from verl_compat.catalog.maths import Maths, Rule

if TYPE_CHECKING:
    from omegaconf import DictConfig


def sampler(data: DictConfig, dataset: Any, maths: Maths) -> Any:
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


def balance(lengths: list[int], group: Any, maths: Maths) -> tuple[list[int], dict[str, Any]]:
    """The new order of the replies for the actor's worker `group`, and the `global_seqlen` metrics."""
    from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions, log_seqlen_unbalance

    if Rule.BALANCES_BY_WORLD_SIZE in maths.rules:
        ranks = group.world_size
    else:
        ranks = max(group._dispatch_info.get("actor") or group._query_dispatch_info("actor")) + 1
    work = sizes(lengths, maths)
    parts = get_seqlen_balanced_partitions(work, k_partitions=ranks, equal_size=True)
    if Rule.LONG_REPLIES_IN_THE_MIDDLE in maths.rules:
        rising = [sorted(part, key=work.__getitem__) for part in parts]
        parts = [[*part[::2], *reversed(part[1::2])] for part in rising]
    logged = work if Rule.LOGS_WORKLOADS in maths.rules else lengths
    return [row for part in parts for row in part], log_seqlen_unbalance(logged, parts, "global_seqlen")
