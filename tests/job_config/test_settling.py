"""The settings of servers that have no trainer."""

import pytest

from verl_compat import ConfigError
from verl_compat.job_config import settling

ROLLOUT = "actor_rollout_ref.rollout"
TRAINER = {"trainer.nnodes": 3, "trainer.n_gpus_per_node": 4}


@pytest.mark.parametrize(
    ("release", "settings", "gpus", "shape"),
    [
        ("0.6.1", {}, 12, (None, None)),
        ("0.8.0", {f"{ROLLOUT}.n_gpus_per_node": 8}, 12, (3, 4)),
        ("0.8.0", {"trainer.nnodes": 1}, 4, (1, 4)),
        ("0.8.0", {f"{ROLLOUT}.nnodes": 1, f"{ROLLOUT}.n_gpus_per_node": 2}, 2, (1, 2)),
    ],
)
def test_standalone_servers_take_their_own_nodes_or_else_the_trainers(catalogued_job, release, settings, gpus, shape):
    config = catalogued_job(release, TRAINER | settings)

    assert settling.place_standalone(config) == gpus

    rollout = config.actor_rollout_ref.rollout
    assert (rollout.get("nnodes"), rollout.get("n_gpus_per_node")) == shape


def test_standalone_servers_leave_no_gpu_over(catalogued_job):
    with pytest.raises(ConfigError, match="tensor_model_parallel_size"):
        settling.place_standalone(catalogued_job("0.8.0", {"trainer.n_gpus_per_node": 3}))
