"""verl's own SGLang server classes, over the stand-in engine in stand_in/."""

import sys
from pathlib import Path
from unittest import mock

import pytest

from verl_compat import Rollout, Workers, testing

pytestmark = [pytest.mark.cluster, pytest.mark.engines, pytest.mark.sampled("0.7.1")]
ROLLOUT = "actor_rollout_ref.rollout"
SGLANG = f"{ROLLOUT}.name=sglang"


@pytest.fixture(scope="module")
def cluster_with_stand_in(shared_cluster):
    shared_cluster.stop()
    with mock.patch.object(sys, "path", [str(Path(__file__).with_name("stand_in")), *sys.path]):
        import torch

        with mock.patch.object(torch.cuda, "is_available", torch.cuda.is_available), testing.cpu_cluster(4) as cluster:
            yield cluster
    for name in [name for name in sys.modules if "sglang" in name.partition("_")[0] or ".sglang_rollout" in name]:
        del sys.modules[name]


@pytest.fixture
def cpu_cluster(cluster_with_stand_in):
    yield cluster_with_stand_in
    cluster_with_stand_in.reset()


@pytest.mark.parametrize(
    "mode", ["colocated", *(pytest.param(mode, marks=pytest.mark.full) for mode in ("separate", "fully_async"))]
)
def test_each_mode(train, tiny_job, long_prompts, mode):
    assert len(train(tiny_job(SGLANG, *long_prompts), mode)) == 3


@pytest.mark.full
def test_servers_that_never_sleep(train, tiny_job):
    assert len(train(tiny_job(SGLANG, f"{ROLLOUT}.free_cache_engine=false"), "separate")) == 3


def test_lora_where_sglang_gets_no_adapter(train, tiny_job):
    from verl_compat.installed import traits

    if traits.SGLANG_SERVES_ADAPTERS:
        pytest.skip("this release gives SGLang the adapter, and the stand-in serves none")
    config = tiny_job(SGLANG, "actor_rollout_ref.model.lora_rank=8", "actor_rollout_ref.actor.use_kl_loss=true")
    assert train(config)[-1]["actor/kl_loss"] > 1e-3


@pytest.mark.full
def test_one_rollout_after_another(loop, tiny_job):
    config = tiny_job(SGLANG)
    with Rollout.create(config) as standalone:
        batch = loop.sample(standalone)
    with Workers.create(config) as workers:
        assert loop.matches(workers, batch)
        for _ in range(2):
            with Rollout.create(config, workers) as rollout:
                loop.step(workers, rollout)
