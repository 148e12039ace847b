"""Two real training jobs, each in its own process, share one lock."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest

import verl_compat

JOB = """
import json, sys, time
import ray, verl_compat
from verl_compat.testing import tiny_job
from verl_compat_adapters.timeslice import TimesliceTrainer

folder, mode, fail_at = sys.argv[1], sys.argv[2], int(sys.argv[3])

class Logging(TimesliceTrainer):
    def log(self, event):
        with open(f"{folder}/events", "a") as file:
            print(json.dumps([event, time.time()]), file=file)

    def on_init_workers_begin(self): self.log("init")
    def on_train_begin(self): self.log("loaded")
    def on_sample_end(self): self.log("train")
    def on_update_weights_end(self, synced): self.log("synced")
    def on_save_checkpoint(self, force): self.log("save")
    def on_step_end(self, step, metrics):
        self.log("step")
        assert step != fail_at, "failing on purpose"

verl_compat.run(tiny_job(folder, "trainer.save_freq=2"), trainer=Logging, mode=mode)
"""


@pytest.mark.cluster
@pytest.mark.sampled("0.9.1")
@pytest.mark.parametrize("mode", ["separate", pytest.param("fully_async", marks=pytest.mark.full)])
def test_two_jobs_take_turns_and_one_failing_does_not_block_the_other(cpu_cluster, orchestrator, tmp_path, mode):
    if mode == "fully_async" and not verl_compat.has("fully_async"):
        pytest.skip("this install has no fully async trainer")
    jobs = {}
    for job, fail_at in {"a": 0, "b": 2}.items():
        (tmp_path / job).mkdir()
        command = [sys.executable, "-c", JOB, tmp_path / job, mode, str(fail_at)]
        jobs[job] = subprocess.Popen(command, env=os.environ | orchestrator.environment(job))
    try:
        assert {job: process.wait(timeout=600) for job, process in jobs.items()} == {"a": 0, "b": 1}
    finally:
        for process in jobs.values():
            process.kill()

    assert (orchestrator.holder, orchestrator.queue) == (None, [])
    assert sum(one[0] != other[0] for one, other in pairwise(orchestrator.turns)) >= 3
    for job, steps in {"a": 3, "b": 2}.items():
        events = [json.loads(line) for line in (tmp_path / job / "events").read_text().splitlines()]
        turns = [(start, end) for holder, start, end in orchestrator.turns if holder == job]
        assert [event for event, at in events if not any(start <= at <= end for start, end in turns)] == []
        assert [event for event, _ in events].count("step") == steps
        assert any(event == "save" for event, _ in events)
