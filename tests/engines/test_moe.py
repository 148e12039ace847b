"""A mixture of experts through `run`. The servers start from random weights, so experts that never arrive show."""

from functools import partial
from importlib.metadata import version

import pytest

pytestmark = [pytest.mark.cluster, pytest.mark.full]
TWO_STEPS = "trainer.total_training_steps=2"


@pytest.fixture(params=["cpu", pytest.param("vllm", marks=pytest.mark.engines)])
def job(request, tiny_job, tmp_path):
    from verl_compat.testing.model import write_moe_model

    if request.param == "vllm" and version("vllm").startswith("0.10."):
        pytest.skip("vLLM 0.10 runs experts on a CPU only with Intel's extension")
    return partial(tiny_job, TWO_STEPS, rollout=request.param, model=write_moe_model(tmp_path / "moe"))


def test_the_experts_are_served_as_they_were_trained(train, job):
    assert len(train(job())) == 2
