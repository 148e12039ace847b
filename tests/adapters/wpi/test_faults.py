"""Each fault ends in exact weights or in an error that names its cause, and the next sync works."""

import asyncio
import multiprocessing
import runpy
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest

from verl_compat.errors import WeightSyncError
from verl_compat_adapters.wpi import WPICheckpointEngine
from verl_compat_adapters.wpi.channel import Channel, UnixStream
from verl_compat_adapters.wpi.driver_memory import HostMemory

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.9.1")]  # for torch

MIB = 1 << 20
both_routes = pytest.mark.parametrize("node", [0, 1], ids=["shared", "propagated"])


def assert_errors(outcomes, *words):
    for outcome in outcomes:
        assert isinstance(outcome, WeightSyncError), outcome
        assert all(word in str(outcome) for word in words), outcome


def assert_recovers(machine, job, model):
    for engine in job.trainers + job.readers:
        engine._settings = replace(engine._settings, timeout=20)
    job.sync(model(99))
    assert_holds_one_staging(machine, job)


def assert_holds_one_staging(machine, job):
    """Only drivers in this process show their claims."""
    folders = [driver.folder for driver in machine.drivers.values()]
    workers = sum(engine._settings.folder in folders for engine in job.trainers + job.readers)
    machine.wait_until(lambda: len(machine.claims()) == 2 * workers)


@both_routes
def test_driver_absent(machine, model, node):
    if node:
        machine.start(0)
    job = machine.job(node, timeout=2)
    assert_errors(job.attempt(model(0)), "No WPI driver answered", f"{machine.folder(node)}/wpi-grpc.sock")
    machine.start(node)
    assert_recovers(machine, job, model)


def test_driver_starts_late(machine, model):
    job = machine.job(0)

    async def start_driver():
        await asyncio.sleep(0.2)
        machine.start(0)

    job.connect()
    _, received, _ = job.run(job.trainers[0].send_weights(model(0)), job.collect(job.readers[0]), start_driver())
    job.assert_same(received, model(0))


def test_driver_refuses_to_stage(two_nodes, model, monkeypatch):
    def refuse(*_):
        raise WeightSyncError("")

    job = two_nodes.job(0)
    with monkeypatch.context() as patch:
        patch.setattr(HostMemory, "allocate", refuse)
        assert_errors(job.attempt(model(0)), "did not stage 2 MiB as verl-weights", "INTERNAL", "no GPU")
    assert_recovers(two_nodes, job, model)


def test_driver_killed_under_a_shared_buffer(machine, model):
    """Mapped memory outlives its driver, so this sync ends well."""
    driver, job = machine.start_process(), machine.job(0)

    async def kill(count):
        driver.kill()
        driver.wait()

    job.sync(model(0), kill)
    machine.start_process()
    job.sync(model(1))


@pytest.mark.parametrize(("victim", "restart"), [(0, False), (0, True), (1, False), (1, True)])
def test_driver_killed_while_propagating(machine, model, victim, restart):
    machine.start(1 - victim)
    driver, job = machine.start_process(victim), machine.job(1)

    async def kill(count):
        if count == 1:
            driver.kill()
            driver.wait()
            if restart:
                machine.start(victim)

    assert_errors(job.attempt(model(0), kill), "WPI driver", str(machine.root))
    if not restart:
        machine.start(victim)
    assert_recovers(machine, job, model)


def test_driver_frozen(machine, model):
    machine.start(1)
    driver, job = machine.start_process(0), machine.job(1, timeout=2)

    async def freeze(count):
        driver.send_signal(signal.SIGSTOP)

    sent, received = job.attempt(model(0), freeze)
    assert_errors([sent, received], "verl-weights")
    driver.send_signal(signal.SIGCONT)
    assert_recovers(machine, job, model)


def run_with_doomed(job, doomed, survivors):
    """Moves ``doomed`` to another process, which dies half way. Returns the survivors' outcomes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    ours, theirs = context.Pipe()
    script = str(Path(__file__).with_name("doomed_worker.py"))
    process = context.Process(target=runpy.run_path, args=(script, {"pipe": theirs, "engine": doomed}))
    process.start()
    theirs.close()
    doomed.prepare, doomed.init_process_group = ours.recv, lambda **part: ours.send(part)
    try:
        job.connect()
        outcomes = job.run(*survivors)
        process.join(20)
        assert process.exitcode == -signal.SIGKILL
    finally:
        process.kill()
    return outcomes


@both_routes
def test_reader_killed(two_nodes, model, node):
    job, weights = two_nodes.job(0, node), iter(model(0, [100_000] * 60))
    survivors = job.trainers[0].send_weights(weights), job.collect(job.readers[0])
    assert_errors(run_with_doomed(job, job.readers[1], survivors), "Lost contact with rollout worker 1")
    assert not list(weights), "the other trainer ranks would hang in their collectives"
    job.readers[1] = two_nodes.engine(node)
    assert_recovers(two_nodes, job, model)


@both_routes
def test_sender_killed(two_nodes, model, node):
    job = two_nodes.job(node)
    assert_errors(run_with_doomed(job, job.trainers[0], [job.collect(job.readers[0])]), "Lost contact with the sender")
    job.trainers[0] = two_nodes.engine(is_master=True)
    assert_recovers(two_nodes, job, model)


@both_routes
def test_a_stalled_reader_fails_the_sync_and_never_sees_the_next(two_nodes, model, node):
    job, old, new = two_nodes.job(node, timeout=2, zero_copy=True), model(0, [400_000] * 9), model(1)

    async def scenario():
        job.connect()
        stalled = job.readers[0].receive_weights()
        failure, first = await asyncio.gather(job.trainers[0].send_weights(old), anext(stalled), return_exceptions=True)
        assert_errors([failure], "Waited 2 s for rollout worker 0")
        job.connect()
        _, received = await asyncio.gather(job.trainers[0].send_weights(new), job.collect(job.readers[0]))
        job.assert_same(received, new)
        job.assert_same([first], old[:1])
        del first
        with pytest.raises(WeightSyncError, match="given up by the sender"):
            async for name, tensor in stalled:
                job.assert_same([(name, tensor)], [(name, dict(old)[name])])

    asyncio.run(scenario())
    assert_holds_one_staging(two_nodes, job)


@both_routes
def test_reader_late(two_nodes, model, node):
    job = two_nodes.job(0, node)

    async def late():
        await asyncio.sleep(0.3)
        return await job.collect(job.readers[1])

    job.connect()
    _, _, received = job.run(job.trainers[0].send_weights(model(0)), job.collect(job.readers[0]), late())
    job.assert_same(received, model(0))


def test_reader_too_late(two_nodes, model):
    job = two_nodes.job(0, 1, timeout=0.5)
    job.connect()
    outcomes = job.run(job.trainers[0].send_weights(model(0)), job.collect(job.readers[0]))
    assert_errors(outcomes, "Waited 0.5 s for rollout worker 1 (node 127.0.0.2")
    assert_errors(job.run(job.collect(job.readers[1])), "Could not reach the sender")
    assert_recovers(two_nodes, job, model)


def test_sender_never_starts(two_nodes, model):
    job = two_nodes.job(0, timeout=0.2)
    job.connect()
    began = time.monotonic()
    assert_errors(job.run(job.collect(job.readers[0])), "Waited 0.3 s for the sender")
    assert time.monotonic() - began < 10
    assert_recovers(two_nodes, job, model)


def test_consumer_stops_early(two_nodes, model):
    job = two_nodes.job(0)

    async def take_one():
        async for _ in job.readers[0].receive_weights():
            break

    job.connect()
    assert_errors(job.run(job.trainers[0].send_weights(model(0)), take_one())[:1], "stopped before the last tensor")
    assert_recovers(two_nodes, job, model)


def test_a_consumer_that_keeps_views_is_stopped(two_nodes, model):
    job = two_nodes.job(0, zero_copy=True)

    async def keep_all():
        return [weight async for weight in job.readers[0].receive_weights()]

    job.connect()
    assert_errors(job.run(job.trainers[0].send_weights(model(0)), keep_all()), "still holds w0", "zero_copy=false")
    assert_recovers(two_nodes, job, model)


def test_generator_fails(two_nodes, model):
    def weights():
        yield from model(0)
        raise ZeroDivisionError("in the all-gather")

    job = two_nodes.job(0, 1)
    sent, *received = job.attempt(weights())
    assert isinstance(sent, ZeroDivisionError)
    assert_errors(received, "in the all-gather")
    assert_recovers(two_nodes, job, model)


def test_sender_cancelled(two_nodes, model):
    job = two_nodes.job(1)

    async def scenario():
        sending = asyncio.create_task(job.trainers[0].send_weights(model(0)))

        async def cancel(count):
            sending.cancel()

        await job.collect(job.readers[0], cancel)

    job.connect()
    assert_errors(job.run(scenario()), "CancelledError")
    assert_recovers(two_nodes, job, model)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("size", [4, MIB])
def test_tensors_without_plain_values_are_refused(two_nodes, torch, model, size):
    job, dense = two_nodes.job(0), torch.ones(size)
    for tensor in dense.to_sparse(), dense.to("meta"), torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8), None:
        assert_errors(job.attempt([("odd", tensor)]), "The weight 'odd' cannot be sent")
        assert_errors(job.attempt([("plain", torch.ones(1)), ("odd", tensor)]), "The weight 'odd' cannot be sent")
    assert_recovers(two_nodes, job, model)


def test_bucket_sizes_differ(two_nodes, model):
    job = two_nodes.job(0)
    job.readers.append(two_nodes.engine(1, bucket_size=8 * MIB))
    with pytest.raises(WeightSyncError, match=r"4 MiB and that of rollout worker 1 .* is 8 MiB"):
        job.connect()
    job.readers.pop()
    assert_recovers(two_nodes, job, model)


def test_driver_gives_a_smaller_buffer(two_nodes, model, monkeypatch):
    job, allocate = two_nodes.job(1), HostMemory.allocate
    with monkeypatch.context() as patch:
        patch.setattr(HostMemory, "allocate", lambda self, size, shard: allocate(self, size // 2, shard))
        assert_errors(job.attempt(model(0)), "has 1048576 bytes, not 2097152")
    assert_recovers(two_nodes, job, model)


@pytest.mark.parametrize("masters", [0, 2])
def test_one_rank_must_be_master(machine, masters):
    metadata = [machine.engine(is_master=rank < masters).prepare() for rank in range(3)]
    with pytest.raises(WeightSyncError, match=f"is_master=True, and {masters} were"):
        WPICheckpointEngine.build_topology(2, 1, metadata)


def test_two_nodes_with_one_address(two_nodes, model):
    job = two_nodes.job()
    job.readers = [two_nodes.engine(0, socket_dir=str(two_nodes.folder(1)), timeout=2)]
    assert_errors(job.attempt(model(0)), "is not the memory that the sender", "same WPI_NODE_IP")


def test_a_reader_that_maps_other_memory_takes_nothing(two_nodes, model, monkeypatch):
    """A real driver that allocates twice, or relocates, hands out such memory."""
    job, driver = two_nodes.job(0), two_nodes.drivers[0]
    with monkeypatch.context() as patch:
        patch.setattr(driver, "_staged", lambda _: HostMemory().allocate(2 * MIB, 0))
        assert_errors(job.attempt(model(0)), "is not the memory that the sender")
    assert_recovers(two_nodes, job, model)


@pytest.mark.parametrize(("fault", "words"), [("dropped", "received nothing"), ("bit", "holds other bytes")])
def test_a_transfer_that_goes_wrong_in_silence(two_nodes, model, monkeypatch, fault, words):
    job = two_nodes.job(1, timeout=2)
    job.sync(model(0, [1000]))

    def copy(self, source, target, offset, length):
        if fault == "bit":
            data = bytearray(source.host_bytes[:length])
            data[700] ^= 1
            target.host_bytes[:length] = data

    with monkeypatch.context() as patch:
        patch.setattr(HostMemory, "copy", copy)
        assert_errors(job.attempt(model(0, [1000])), words, "verl-weights")
    assert_recovers(two_nodes, job, model)


@pytest.mark.parametrize("kind", [b'"batch"', b'"ack"'])
def test_garbled_message(two_nodes, model, monkeypatch, kind):
    job, send = two_nodes.job(0), UnixStream.send

    async def garble(self, data, timeout):
        await send(self, data[:-3] + b"7" + data[-2:] if kind in data else data, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(UnixStream, "send", garble)
        assert_errors(job.attempt(model(0)), "A garbled message came from")
    assert_recovers(two_nodes, job, model)


def test_only_this_syncs_peers_may_join(two_nodes, model):
    job = two_nodes.job(0)
    old = job.connect().invitation
    new = job.connect().invitation
    silent, noisy, outdated = (UnixStream.dial(new.address) for _ in range(3))

    async def outdated_reader():
        await noisy.send(b"GET / HTTP/1.1\r\n\r\n", 5)
        with Channel(outdated, "the sender", new.number, 5) as channel:
            await channel.send("hello", rank=1, secret=old.secret)
            with pytest.raises(WeightSyncError, match="Lost contact"):
                await channel.receive("map", awaited="answer")
        return await job.collect(job.readers[0])

    _, received = job.run(job.trainers[0].send_weights(model(0)), outdated_reader())
    job.assert_same(received, model(0))
    silent.close()
    noisy.close()
