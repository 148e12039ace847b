"""Where the inference servers go."""

import pytest

from verl_compat import ConfigError
from verl_compat.rollout import layout

ROLLOUT = "actor_rollout_ref.rollout"


@pytest.mark.parametrize(
    ("settings", "gpus", "named"),
    [
        ({"actor_rollout_ref.hybrid_engine": False}, 2, "hybrid_engine"),
        ({f"{ROLLOUT}.checkpoint_engine.backend": "nccl"}, 2, "checkpoint_engine.backend"),
        ({}, 3, "tensor_model_parallel_size"),
    ],
)
def test_a_rollout_that_cannot_share_the_workers_gpus_is_refused(catalogued_job, settings, gpus, named):
    layout.check_hybrid(catalogued_job("0.8.0"), 2)
    with pytest.raises(ConfigError, match=named):
        layout.check_hybrid(catalogued_job("0.8.0", settings), gpus)
