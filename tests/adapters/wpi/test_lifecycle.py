"""What a job costs the driver, and that it gives all of it back."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from verl_compat.errors import WeightSyncError
from verl_compat_adapters.wpi import claims
from verl_compat_adapters.wpi.driver_memory import HostMemory
from verl_compat_adapters.wpi.settings import Settings

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.9.1")]  # for torch

MIB = 1 << 20
# Syncs once, and then waits to be killed.
JOB = """
import asyncio, sys, torch
from verl_compat_adapters.wpi import WPICheckpointEngine, claims

if sys.argv[2] == "with its janitor":
    claims.hand_to_janitor = lambda *_: None
sender, reader = (WPICheckpointEngine(4 << 20, is_master=n == 0, socket_dir=sys.argv[1]) for n in range(2))
for engine, side in zip((sender, reader), sender.build_topology(1, 1, [sender.prepare(), reader.prepare()])):
    engine.init_process_group(side["plan"][0])

async def sync():
    sending = asyncio.create_task(sender.send_weights([("w", torch.ones(3))]))
    print([name async for name, _ in reader.receive_weights()], await sending, flush=True)

asyncio.run(sync())
input()
"""


def eight_gpus(machine, variant, **settings):
    drivers = machine.start(0, variant), machine.start(1, variant)
    job = machine.job(**settings)
    job.readers = [machine.engine(1, gpu=gpu) for gpu in range(8)]
    return job, *drivers


@pytest.mark.parametrize(("variant", "calls_per_batch"), [("sharded", 1), ("fork", 8)])
def test_twenty_syncs_cost_a_real_driver_no_more_than_one(machine, model, variant, calls_per_batch):
    job, source, target = eight_gpus(machine, variant)
    job.sync(model(0, [10]))
    machine.wait_until(lambda: target.kept["descriptors"] == 48)
    routes = set(source.routes)
    for step in range(1, 20):
        job.sync(model(step, [10]))
    assert (source.calls["stage"], target.calls["stage"]) == (2, 16)
    assert (source.kept, target.kept) == ({"threads": 4, "descriptors": 6}, {"threads": 32, "descriptors": 48})
    # One more is the question that tells the revisions apart.
    assert source.calls["communicators"] == 20 * calls_per_batch + 1
    assert source.routes == routes


def test_a_thousand_syncs_leave_threads_and_descriptors_flat_on_both_sides(machine, torch):
    processes = [os.getpid(), machine.start_process(0).pid, machine.start_process(1).pid]
    job = machine.job(0, 1)
    here, there = job.readers

    def held():
        gc.collect()
        counts = [len(os.listdir(f"/proc/{pid}/{kind}")) for pid in processes for kind in ("fd", "task")]
        return [*counts, Path("/proc/self/maps").read_text().count("wpi-buffer"), len(list(machine.root.rglob("*")))]

    def sync(steps):
        for step in steps:
            job.readers = [here, there] if step % 10 == 9 else [here]
            job.sync([("w", torch.full([3], step))])

    sync(range(20))
    before = held()
    sync(range(1000))
    # A pool of gRPC may start a few more threads, whatever the number of syncs.
    slack = [0, 4] * 3 + [0, 0]
    machine.wait_until(lambda: all(now <= then + more for now, then, more in zip(held(), before, slack, strict=True)))


def test_a_job_that_is_dropped_gives_everything_back(two_nodes, model):
    job = two_nodes.job(0, 0, 1)
    job.sync(model(0, [10]))
    assert len(two_nodes.claims()) == 8
    del job
    two_nodes.wait_until(lambda: not two_nodes.claims())
    two_nodes.wait_until(
        lambda: {path.name for path in two_nodes.root.glob("*/*")} == {"wpi-grpc.sock", "wpi-peer.sock"}
    )


def test_a_reader_that_goes_leaves_the_buffer_to_the_others(two_nodes, model):
    job = two_nodes.job(1, 1)
    job.sync(model(0, [10]))
    del job.readers[0]
    two_nodes.wait_until(lambda: len(two_nodes.claims()) == 4)
    job.sync(model(1))
    assert two_nodes.drivers[1].kept["threads"] == 4


def start_job(machine, how):
    command = [sys.executable, "-c", JOB, machine.folder(), how]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = machine.stack.enter_context(subprocess.Popen(command, **pipes, start_new_session=True))
    machine.stack.callback(process.kill)
    assert process.stdout.readline().startswith(b"['w']")
    return process


def test_a_killed_job_is_unstaged(two_nodes):
    process = start_job(two_nodes, "alone")
    assert len(two_nodes.claims()) == 4
    os.killpg(process.pid, signal.SIGKILL)
    two_nodes.wait_until(lambda: not two_nodes.drivers[0].buffers)


def test_a_restarted_job_reclaims_what_a_killed_container_staged(two_nodes, model):
    process, neighbour = start_job(two_nodes, "with its janitor"), two_nodes.job(0)
    killed = two_nodes.claims()
    neighbour.sync(model(0, [10]))
    living = two_nodes.claims() - killed
    assert len(killed & two_nodes.claims()) == len(living) == 4
    process.kill()
    process.wait()
    restarted = two_nodes.job(0, bucket_size=8 * MIB)
    restarted.sync(model(1, [10]))
    assert two_nodes.claims() & (killed | living) == living
    assert len(two_nodes.drivers[0].buffers) == 4


@pytest.mark.parametrize("opens", [True, False], ids=["until the first staging", "ever"])
def test_a_folder_that_cannot_be_written(two_nodes, model, monkeypatch, caplog, opens):
    create = claims.ClaimFile.create

    def guarded(folder, names):
        if folder == two_nodes.folder() and not (opens and two_nodes.claims()):
            raise PermissionError(13, "Permission denied")
        return create(folder, names)

    monkeypatch.setattr(claims.ClaimFile, "create", guarded)
    job = two_nodes.job(0)
    job.sync(model(0, [10]))
    assert len(list(two_nodes.root.rglob("*claims"))) == 2 * opens
    assert ("stay until the driver restarts" in caplog.text) != opens
    del job
    two_nodes.wait_until(lambda: not two_nodes.claims())


def test_a_failed_sync_unstages_only_after_its_transfer(two_nodes, model, monkeypatch):
    may_end, copy = threading.Event(), HostMemory.copy
    monkeypatch.setattr(HostMemory, "copy", lambda *arguments: may_end.wait(60) and copy(*arguments))
    job = two_nodes.job(1, timeout=2)
    assert all(isinstance(outcome, WeightSyncError) for outcome in job.attempt(model(0, [10])))
    time.sleep(5 * Settings().settle_seconds)
    assert len(two_nodes.claims()) == 4
    may_end.set()
    two_nodes.wait_until(lambda: not two_nodes.claims())


def test_the_claims_of_a_worker_killed_in_a_transfer_wait_for_it_to_end(two_nodes, model, monkeypatch):
    driver = two_nodes.drivers[0]
    driver.stage("left", "b", 2 * MIB, 0)
    left = claims.ClaimFile.create(two_nodes.folder(), ["left"])
    left.in_transfer = True
    left.close()
    monkeypatch.setattr(Settings, "settle_seconds", 1.0)
    began = time.monotonic()
    two_nodes.job(0).sync(model(0, [10]))
    two_nodes.wait_until(lambda: "b" not in driver.buffers)
    assert time.monotonic() - began >= 1


def test_a_sync_that_is_cancelled_while_it_stages_leaves_nothing(two_nodes, model, monkeypatch):
    job, entered, allocate = two_nodes.job(0), threading.Event(), HostMemory.allocate
    monkeypatch.setattr(HostMemory, "allocate", lambda *args: (entered.set(), time.sleep(0.1), allocate(*args))[2])

    async def cancelled():
        sending = asyncio.create_task(job.trainers[0].send_weights(model(0)))
        await asyncio.to_thread(entered.wait)
        sending.cancel()

    job.connect()
    assert isinstance(job.run(cancelled(), job.collect(job.readers[0]))[1], WeightSyncError)
    two_nodes.wait_until(lambda: not two_nodes.drivers[0].buffers and not list(two_nodes.root.rglob("*claims")))


@pytest.mark.parametrize(("job_id", "mappings"), [("", 4), ("job-a", 2)])
def test_a_time_sliced_trainer_maps_nothing_between_syncs(machine, model, monkeypatch, job_id, mappings):
    def mapped():
        return {line for line in Path("/proc/self/maps").read_text().splitlines() if "wpi-buffer" in line}

    monkeypatch.setenv("TIMESLICE_JOB_ID", job_id)
    driver, job, before = machine.start(), machine.job(0), mapped()
    for step in range(3):
        job.sync(model(step, [10]))
        assert len(mapped() - before) == mappings  # two of them are the reader's
    assert driver.calls["stage"] == 4
