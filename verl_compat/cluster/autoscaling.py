"""Asks Ray's autoscaler whether the cluster can grow, and whether nodes are on their way."""

from __future__ import annotations

import json
import re
from typing import Any

# A cluster of fixed size has an autoscaler too, which only watches. These are its names for the nodes.
_WATCHED_NODE = re.compile(r"node_[0-9a-f]+|local\.cluster\.node|ray\.head\.default|")


def is_on() -> bool:
    coming, kinds = _report()
    return coming or not all(map(_WATCHED_NODE.fullmatch, kinds))


def nodes_are_coming() -> bool:
    return _report()[0]


def _report() -> tuple[bool, list[str]]:
    """Whether nodes are starting, and the types of those that run."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental import internal_kv

    if text := internal_kv._internal_kv_get("__autoscaling_status"):
        report: dict[str, Any] = json.loads(text).get("autoscaler_report") or {}
        coming = report.get("pending_nodes") or any((report.get("pending_launches") or {}).values())
        return bool(coming), list(report.get("active_nodes") or ())
    if not is_autoscaler_v2():
        return False, []
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    kinds = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
    return bool(status.pending_nodes or status.pending_launches), kinds
