"""Two real training jobs, each in its own process, share one lock."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest

import verl_compat
from verl_compat_adapters.timeslice.status import State

JOB = """
import json, os, sys, time
import ray, verl_compat
from verl_compat.testing import tiny_job
from verl_compat_adapters.timeslice import TimesliceTrainer

folder, mode, steps, fail_at = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])

class Logging(TimesliceTrainer):
    def note(self, event, name="events"):
        with open(f"{folder}/{name}", "a") as file:
            print(json.dumps([event, time.time()]), file=file)

    def on_init_workers_begin(self):
        self.note(os.getpid(), "processes")
        self.note("init")
    def on_init_workers_end(self):
        worker = self.native.actor_rollout_wg.workers[0]
        self.note(ray.get(worker.__ray_call__.remote(lambda _: os.getpid())), "processes")
    def on_train_begin(self): self.note("loaded")
    def on_sample_end(self): self.note("train")
    def on_update_weights_end(self, synced): self.note("synced")
    def on_save_checkpoint(self, force): self.note("save")
    def on_step_end(self, step, metrics):
        self.note("step")
        assert step != fail_at, "failing on purpose"

config = tiny_job(folder, "trainer.save_freq=2", f"trainer.total_training_steps={steps}", "trainer.total_epochs=99")
verl_compat.run(config, trainer=Logging, mode=mode)
"""


class Job:
    """The node's agent takes the trainer's processes for the ones on the GPUs."""

    def __init__(self, group, folder, mode, steps, fail_at=0, **options):
        self.name, self._folder = folder.name, folder
        folder.mkdir()
        group.cluster.add_pods(self.name, self._is_alive)
        command = [sys.executable, "-c", JOB, folder, mode, str(steps), str(fail_at)]
        # The test cluster has one node.
        variables = {**os.environ, **group.environment(self.name), "TIMESLICE_REQUIRE_PG_PINNING": "0"}
        self.process = subprocess.Popen(command, env=variables, **options)

    def notes(self, name="events"):
        with suppress(FileNotFoundError):
            return [json.loads(line) for line in (self._folder / name).read_text().split("\n")[:-1]]
        return []

    def steps(self):
        return sum(event == "step" for event, _ in self.notes())

    def _is_alive(self):
        try:
            states = [Path(f"/proc/{pid}/status").read_text() for pid, _ in self.notes("processes")]
        except OSError:
            return False
        return bool(states) and not any("zombie" in state for state in states)


@pytest.mark.cluster
@pytest.mark.sampled("0.9.1")
@pytest.mark.parametrize(
    ("mode", "end"), [("separate", "stopped"), pytest.param("fully_async", "failed", marks=pytest.mark.full)]
)
def test_two_jobs_take_turns_and_one_ends_early_while_the_other_trains_on(cpu_cluster, group, tmp_path, mode, end):
    if mode == "fully_async" and not verl_compat.has("fully_async"):
        pytest.skip("this install has no fully async trainer")
    a = Job(group, tmp_path / "a", mode, steps=3)
    b = Job(group, tmp_path / "b", mode, steps=99, fail_at=1 if end == "failed" else 0)
    try:
        deadline = time.monotonic() + 600
        while not b.steps():
            assert b.process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        if end == "stopped":
            b.process.send_signal(signal.SIGTERM)  # as `ray job stop` and Kubernetes do
        assert b.process.wait(timeout=600) != 0
        assert a.process.wait(timeout=600) == 0
    finally:
        a.process.kill()
        b.process.kill()

    group.wait_until(lambda status: not status.holder and not status.waiters)
    assert group.cluster.states() == {"a": State.SAVED, "b": State.SAVED}, "an end must not fault the group"
    on_gpus = [job for _, job, state in group.cluster.history if state == State.RUNNING]
    assert sum(one != other for one, other in pairwise(on_gpus)) >= 3
    for job in a, b:
        assert [event for event, at in job.notes() if not group.cluster.had_gpus(job.name, at)] == []
    assert a.steps() == 3 and "save" in dict(a.notes())


@pytest.mark.cluster
@pytest.mark.full
def test_ctrl_c_ends_a_job_that_waits(cpu_cluster, group, tmp_path):
    with group.lock("a").turn():
        b = Job(group, tmp_path / "b", "separate", steps=3, stderr=subprocess.PIPE, text=True)
        try:
            assert "job 'a' holds the lock" in next(line for line in b.process.stderr if "job=b WAITING" in line)
            b.process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in b.process.communicate(timeout=120)[1]
        finally:
            b.process.kill()
    group.wait_until(lambda status: not status.holder and not status.waiters)
    assert not b.notes()
