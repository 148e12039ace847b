from types import SimpleNamespace

import pytest

from verl_compat.workers import batches, legacy


def reported(**values):
    return SimpleNamespace(meta_info={"metrics": {f"actor/{name}": value for name, value in values.items()}})


@pytest.mark.parametrize(
    "output",
    [
        pytest.param(reported(pg_loss=[0.5, 0.5, 1.5, 1.5], grad_norm=[1, 1]), id="shares of two micro-batches"),
        pytest.param(reported(pg_loss=[[1, 3], [1, 3]], grad_norm=[[1, 1], [1, 1]]), id="by rank"),
        pytest.param(reported(pg_loss=[4, 4], grad_norm=[[1, 1], [1, 1]]), id="summed over steps"),
    ],
)
def test_a_loss_is_the_mean_over_optimizer_steps_however_it_was_reported(output):
    assert batches.summary(legacy._per_step(output, "actor", "fsdp")) == {"actor/pg_loss": 2, "actor/grad_norm": 1}


def test_custom_metrics_are_kept_and_reduced_by_name():
    output = reported(ratio_max=[[1], [3]], ratio_min=[1, 3], ratio=[1, 3], loss=1, kl_loss=0)
    samples = batches.flattened(output.meta_info["metrics"])
    assert batches.summary(samples) == {"actor/ratio_max": 3, "actor/ratio_min": 1, "actor/ratio": 2}
