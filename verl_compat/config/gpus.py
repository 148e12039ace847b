"""The trainer's share of a cluster that also serves rollouts."""

from __future__ import annotations

from typing import NamedTuple

from verl_compat.errors import ConfigError


class GpuSplit(NamedTuple):
    nnodes: int
    n_gpus_per_node: int


def split_gpus(nodes: int, gpus_per_node: int, rollout_gpus: int) -> GpuSplit:
    """What is left for training: the rest of a single node, or the remaining whole nodes of several."""
    asked = f"{nodes} node(s) of {gpus_per_node} GPUs, with {rollout_gpus} for rollout"
    if not all(isinstance(count, int) for count in (nodes, gpus_per_node, rollout_gpus)):
        raise ConfigError(f"Cannot split {asked}: all three must be whole numbers.")
    if nodes < 1 or gpus_per_node < 1 or rollout_gpus < 0:
        raise ConfigError(f"Cannot split {asked}: a cluster has a node and a GPU, and no count is negative.")
    left = nodes * gpus_per_node - rollout_gpus
    if left < 1:
        raise ConfigError(f"{asked}, leave {left} GPUs for training. Use fewer for rollout, or add GPUs.")
    if nodes == 1:
        return GpuSplit(1, left)
    if rollout_gpus % gpus_per_node:
        raise ConfigError(
            f"Cannot split {asked}: on several nodes the rollout takes whole ones, "
            f"and {rollout_gpus} is not a multiple of {gpus_per_node}."
        )
    return GpuSplit(left // gpus_per_node, gpus_per_node)
