"""`ray_pg_extra_resources`: extra resources in each pool's bundles, which tie the pool to certain nodes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from verl_compat.adapter_paths import pinning_required_by
from verl_compat.cluster import placement
from verl_compat.cluster.placement import Pool, gpus_in
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

KEY = "ray_pg_extra_resources"
PLACEMENT_SECONDS = placement.PATIENCE_SECONDS

Resources = Mapping[str, float]
Pins = Mapping[str, Resources]


def read_pins(config: DictConfig) -> Pins:
    node = config.get(KEY)
    pins = OmegaConf.to_container(node) if OmegaConf.is_config(node) else node
    if pins is None:
        return {}
    example = "such as {trainer_pool: {trainer_node: 1}}"
    if not isinstance(pins, dict):
        raise ConfigError(f"{KEY} is {pins!r}. It must map pool names to resources, {example}.")
    for prefix, resources in pins.items():
        if not (isinstance(resources, dict) and resources):
            raise ConfigError(f"{KEY}.{prefix!s} is {resources!r}. It must name resources, {example}.")
        for name, amount in resources.items():
            if name in ("CPU", "GPU", "NPU"):
                raise ConfigError(f"{KEY}.{prefix!s} names {name}, which verl sets. Name a custom resource.")
            if type(amount) not in (int, float) or not 0 < amount < math.inf:
                raise ConfigError(f"{KEY}.{prefix!s}.{name} is {amount!r}. Set it to a number above 0.")
    return {str(prefix): resources for prefix, resources in pins.items()}


def prefix_for(pool: str, pins: Pins) -> str | None:
    return max((prefix for prefix in pins if pool.startswith(prefix)), key=len, default=None)


def check_names(pins: Pins, pools: Sequence[Pool]) -> None:
    names = ", ".join(pool.name for pool in pools)
    for prefix in pins:
        if not any(pool.name.startswith(prefix) for pool in pools):
            raise ConfigError(f"{KEY}.{prefix} matches no pool. This job's pools are {names}.")
    unpinned = [pool.name for pool in pools if prefix_for(pool.name, pins) is None]
    if unpinned and (setting := pinning_required_by()):
        raise ConfigError(
            f"{setting} is set, but nothing pins {', '.join(unpinned)}. "
            f"Add +{KEY}.{unpinned[0].rstrip('_0123456789')}.<node resource>=1."
        )


def require_pools(pins: Pins, pools: Sequence[Pool]) -> None:
    """Refuse pools that the cluster has no room for, with their pins, or wait for an autoscaler to make room."""
    extras = {pool.name: pins[prefix] for pool in pools if (prefix := prefix_for(pool.name, pins)) is not None}
    placement.require_pools(
        pools, extras=extras, check_extras=lambda: check_cluster(pins, pools, placement.node_resources())
    )


def check_cluster(pins: Pins, pools: Sequence[Pool], nodes: Sequence[Resources]) -> None:
    """Refuse what Ray would wait for without end. `nodes` holds each node's resources."""
    wanted: Counter[tuple[str, int]] = Counter()
    for pool in pools:
        if (prefix := prefix_for(pool.name, pins)) is not None:
            wanted[prefix, pool.gpus_per_node] += pool.nodes
    for (prefix, gpus), groups in wanted.items():
        for name in pins[prefix]:
            if not any(node.get(name) for node in nodes):
                raise ConfigError(
                    f"{KEY}.{prefix} asks for {name!r}, which no node has. "
                    f"Start one with: ray start --resources='{{\"{name}\": {gpus * pins[prefix][name]:g}}}'"
                )
        if sum(_bundles_on(node, pins[prefix]) // gpus for node in nodes) < groups:
            raise ConfigError(
                f"{KEY}.{prefix} needs {groups} x {gpus} GPUs, each with {dict(pins[prefix])}, and the nodes "
                "that have those resources offer too few. Every GPU takes the full amount: ask for less, "
                "or advertise more with `ray start --resources`."
            )


def _bundles_on(node: Resources, extra: Resources) -> int:
    # The margin allows for sums of fractions: Ray itself counts in ten-thousandths.
    shares = [(node.get(name, 0) + 1e-6) / amount for name, amount in extra.items()]
    return int(min(gpus_in(node), *shares))


def place(pool: str, pins: Pins, bundles: Iterable[Resources], **options: object) -> PlacementGroup:
    """A placement group of `pool`, with the pool's pin in each bundle."""
    from ray.util import placement_group

    prefix = prefix_for(pool, pins)
    pinned = [{**bundle, **({} if prefix is None else pins[prefix])} for bundle in bundles]
    group = placement_group(bundles=pinned, **options)
    need = f"{pool} ({len(pinned)} x {pinned[0]})"
    if not placement.await_groups([group], need, PLACEMENT_SECONDS):
        advice = f"pin every pool in {KEY}" if pins else "free them, or give Ray more"
        raise ConfigError(
            f"No node had room for {need} within {PLACEMENT_SECONDS} s. "
            f"Those resources are taken or lacking: see `ray status`, and {advice}."
        )
    return group
