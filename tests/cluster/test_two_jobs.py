"""Two jobs on one cluster, each with a driver of its own."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import neighbour_job
import pytest
from neighbour_job import NAMES, SCORES, STEPS

import verl_compat
from verl_compat import ConfigError

pytestmark = pytest.mark.cluster


def start(stack, *arguments):
    job = stack.enter_context(subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE))
    stack.callback(job.kill)
    return job


@pytest.mark.full
@pytest.mark.parametrize("mode", ["colocated", "before_v1", "separate", "fully_async", "own_loop"])
def test_each_trains_on_its_own_samples_and_outlives_the_other(mode, cpu_cluster, tiny_job, tmp_path):
    if mode == "fully_async" and not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")
    if mode == "before_v1" and not tiny_job().trainer.get("use_v1"):
        pytest.skip("on this release that is the colocated trainer")

    half_written = tmp_path / "first/saved/global_step_1/actor/model_world_size_4_rank_0.pt"
    half_written.parent.mkdir(parents=True)
    half_written.touch()

    with ExitStack() as stack:
        first, second = (start(stack, neighbour_job.__file__, tmp_path, name, mode) for name in NAMES)
        while first.poll() is None and second.poll() is None:
            time.sleep(0.1)
        assert (first.poll(), second.poll()) == (0, None)
        (tmp_path / "first.ended").touch()
        assert second.wait() == 0

    assert not half_written.exists()
    for name in NAMES:
        assert (tmp_path / f"{name}.scores").read_text().splitlines() == [str(SCORES[name])] * STEPS[name]
        # The job's relative folder is beside its driver, and not in the cluster's working folder.
        saved = tmp_path / name / f"saved/global_step_{STEPS[name]}"
        assert (saved / "actor/model_world_size_1_rank_0.pt").is_file()
        assert json.loads((saved / "verl_compat.json").read_text())["format"] == 3


HOLDER = """
import sys, ray
ray.init(address=sys.argv[1], namespace=sys.argv[2])
ray.util.placement_group([{"GPU": 1}], name="global_poolverl_group_1:0")
sys.stdin.read()
"""


@pytest.mark.sampled("0.9.1")
def test_a_job_in_the_namespace_of_another_is_refused_and_leaves_it_alone(cpu_cluster, tiny_job, monkeypatch):
    import ray

    from verl_compat.cluster import placement

    def states():
        return [group["state"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

    monkeypatch.setattr(placement, "RELEASE_SECONDS", 0)
    with ExitStack() as stack:
        holder = start(stack, "-c", HOLDER, cpu_cluster.address, ray.get_runtime_context().namespace)
        while states() != ["CREATED"]:
            assert holder.poll() is None
            time.sleep(0.1)
        for begin in (verl_compat.run, verl_compat.Workers.create):
            with pytest.raises(ConfigError, match="Another job holds verl's global_pool in the Ray namespace"):
                begin(tiny_job())
        assert states() == ["CREATED"]
