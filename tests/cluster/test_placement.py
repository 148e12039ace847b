"""Between its check for room and its pools, a job keeps its nodes from an autoscaler."""

import json
import time

import pytest

import verl_compat
from verl_compat import ConfigError
from verl_compat.cluster import placement

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.full,
    pytest.mark.parametrize("cpu_cluster", [{"nodes": [{}, {"GPU": 1, "CPU": 0}, {"GPU": 1}]}], indirect=True),
]


def becomes(count, seconds=20):
    """Whether that many GPU nodes are idle in time, by the report on which Ray's autoscaler acts."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    with_gpus = {node["NodeID"] for node in ray.nodes() if node["Resources"].get("GPU")}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        idle = get_cluster_status(ray.get_runtime_context().gcs_address).idle_nodes
        if len(with_gpus & {node.node_id for node in idle}) == count:
            return True
        time.sleep(0.1)
    return False


@pytest.fixture
def autoscaler(cpu_cluster):
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(
        "__autoscaling_status", json.dumps({"autoscaler_report": {"active_nodes": {"gpu": 2}}})
    )
    yield
    internal_kv._internal_kv_del("__autoscaling_status")


def test_the_nodes_are_busy_while_run_starts_and_idle_after_it_fails(autoscaler, tiny_job):
    class Starting(verl_compat.Trainer):
        def __init__(self):
            import ray

            raise ConfigError(f"held: {becomes(0, 10)}, free GPUs: {ray.available_resources()['GPU']}")

    with pytest.raises(ConfigError, match="held: True, free GPUs: 2"):
        verl_compat.run(tiny_job(), Starting)
    assert becomes(2)


def test_a_spare_node_is_let_go_once_the_pools_exist(autoscaler):
    import ray

    with placement.holding_nodes(1):
        assert becomes(0)
        ray.util.placement_group([{"GPU": 1}], name=f"pool{placement.GROUP_MARK}1:0")
        assert becomes(1)
