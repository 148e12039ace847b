"""Drivers, with the real ones' quirks, and jobs that take verl's five steps of a sync without verl."""

import asyncio
import dataclasses
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from verl_compat_adapters.wpi import WPICheckpointEngine, names
from verl_compat_adapters.wpi.driver import Driver
from verl_compat_adapters.wpi.driver_memory import HostMemory
from verl_compat_adapters.wpi.plan import Place

MIB = 1 << 20


class QuirkyDriver(Driver):
    """The embedded driver with the ways of the real ones. What would harm a real one goes in ``misuse``.

    All of them: sockets come late, a repeated claim leaks, Propagate returns before the bytes land, and the
    bytes land out of order. The variants:

    - early: no shards, whole-buffer broadcasts, READY alone
    - acking: like early, and it announces UPDATING and waits for ACK
    - sharded: PRE_UPDATE and READY, merged into one write
    - fork: replays READY to each new listener, and serves one assignment per node
    - silent: every notice is missed
    """

    def __init__(self, *args, variant, **kwargs):
        super().__init__(*args, **kwargs)
        self.variant = variant
        self.misuse = []
        self.propagations = []
        self.acks = threading.Semaphore(0)
        self.acked = 0
        self._stagings = Counter()

    def NodeStageWeight(self, request, context):
        if self.variant in ("early", "acking"):
            request.total_shards = 0
        return super().NodeStageWeight(request, context)

    def NodePropagate(self, request, context):
        self.propagations.append([(part.target_node_id, part.shard_index) for part in request.shard_assignments])
        if len(set(request.target_node_ids)) != len(request.target_node_ids):
            self.misuse.append("a target is repeated")
        if any(
            part.offset_bytes or part.length_bytes % 2 or not part.length_bytes for part in request.shard_assignments
        ):
            self.misuse.append("a transfer has an offset, or an odd or zero length")
        if self.variant in ("early", "acking"):
            request.mode = 0
        if self.variant == "fork":
            last = {part.target_node_id: index for index, part in enumerate(request.shard_assignments)}
            for index in reversed(range(len(request.shard_assignments))):
                if index not in last.values():
                    del request.shard_assignments[index]
        return super().NodePropagate(request, context)

    def stage(self, claim, buffer_id, size, shard):
        self._stagings[claim] += 1
        if self._stagings[claim] > 1:
            self.misuse.append(f"the claim {claim} is repeated")
        if size % (2 * MIB):
            self.misuse.append(f"{size} bytes cannot be freed")
        if buffer_id in self.buffers and self.buffers[buffer_id].claims and self.variant not in ("early", "acking"):
            self.misuse.append(f"several peers stage {buffer_id}")
        super().stage(claim, buffer_id, size, shard)

    def open_sockets(self, buffer_id):
        threading.Timer(0.02, super().open_sockets, [buffer_id]).start()

    def serve_descriptor(self, buffer_id, connection):
        own_gpu = 0 if names.unsharded_id(buffer_id) == buffer_id else int(buffer_id.rpartition("_")[2])
        if connection.recv(64, socket.MSG_PEEK) != b"GPU=%d\n" % own_gpu:
            self.misuse.append(f"{buffer_id} would be relocated")
        super().serve_descriptor(buffer_id, connection)

    def subscribe(self, buffer_id, connection):
        if self.variant == "fork":
            connection.sendall(b"READY\n")
        if self.variant != "acking":
            return super().subscribe(buffer_id, connection)
        self.buffers[buffer_id].subscribers.append(connection)
        for line in connection.makefile("rb"):
            if line == b"ACK\n":
                self.acks.release()

    def notify(self, buffer_id, line):
        if line == b"READY\n" and self.variant != "silent":
            merged = self.variant in ("sharded", "fork")
            super().notify(buffer_id, b"PRE_UPDATE\nREADY\n" if merged else line)

    def land(self, source, buffer_id, offset, length):
        target, data = self._staged(buffer_id).host_bytes, bytes(source.host_bytes[:length])
        if self.variant == "acking":
            super().notify(buffer_id, b"UPDATING\n")
            self.acked += self.acks.acquire(timeout=0.2)

        def land_slowly():
            target[:1024], target[length - 1024 : length] = data[:1024], data[-1024:]
            if self.variant == "fork":
                self.notify(buffer_id, b"READY\n")
            time.sleep(0.01)
            target[:length] = data
            self.notify(buffer_id, b"READY\n")

        threading.Thread(target=land_slowly).start()


class Machine:
    """Stands for any number of nodes, each a folder with a driver."""

    NODES = ("127.0.0.1", "127.0.0.2", "127.0.0.3")

    def __init__(self, root, stack, monkeypatch):
        self.root, self.stack, self.monkeypatch = root, stack, monkeypatch
        self.drivers = {}

    def folder(self, node=0):
        return self.root / str(node)

    def peers(self, node):
        return {address: self.folder(n) for n, address in enumerate(self.NODES) if n != node}

    def start(self, node=0, variant=None, **options):
        kind = Driver if variant is None else partial(QuirkyDriver, variant=variant)
        self.drivers[node] = self.stack.enter_context(
            kind(self.folder(node), HostMemory(), self.peers(node), **options)
        )
        return self.drivers[node]

    def start_process(self, node=0, memory="host"):
        command = [sys.executable, "-m", "verl_compat", "wpi-driver", "--socket-dir", self.folder(node)]
        command += ["--memory", memory, *(f"--peer={address}={path}" for address, path in self.peers(node).items())]
        process = self.stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.stack.callback(process.kill)
        assert process.stdout.readline().startswith("Serving")
        return process

    def claims(self):
        return {
            claim for driver in self.drivers.values() for buffer in driver.buffers.values() for claim in buffer.claims
        }

    def engine(self, node=0, gpu=None, bucket_size=4 * MIB, **settings):
        """``gpu`` puts the worker on that GPU of the node, as far as the plan and the driver can tell."""
        self.monkeypatch.setenv("WPI_NODE_IP", self.NODES[node])
        engine = WPICheckpointEngine(bucket_size, **{"socket_dir": str(self.folder(node)), "timeout": 20, **settings})
        if gpu is not None:
            prepare, place = engine.prepare, Place(self.NODES[node], gpu)
            engine.prepare = lambda: {"peer": dataclasses.replace(prepare()["peer"], place=place)}
        return engine

    def job(self, *reader_nodes, **settings):
        return Job([self.engine(is_master=True, **settings)], [self.engine(node, **settings) for node in reader_nodes])


@dataclasses.dataclass
class Job:
    trainers: list
    readers: list

    def connect(self):
        everyone = self.trainers + self.readers
        sides = WPICheckpointEngine.build_topology(
            len(self.trainers), len(self.readers), [e.prepare() for e in everyone]
        )
        for engines, side in zip((self.trainers, self.readers), sides, strict=True):
            for index, engine in enumerate(engines):
                engine.init_process_group(**{key: values[index] for key, values in side.items()})
        return next(filter(None, sides[0]["plan"]))

    @staticmethod
    async def collect(engine, after_each=None):
        """Owned tensors are kept as they come, so one that is overwritten later fails the comparison."""
        received = []
        async for name, tensor in engine.receive_weights(global_steps=None):
            received.append((name, tensor.clone() if engine._settings.zero_copy else tensor))
            if after_each:
                await after_each(len(received))
        return received

    @staticmethod
    def run(*calls):
        """Each call's result or error."""

        async def together():
            return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)

        return asyncio.run(together())

    def attempt(self, weights, after_each=None):
        self.connect()
        sends = [engine.send_weights(iter(weights), global_steps=None) for engine in self.trainers]
        return self.run(*sends, *(self.collect(engine, after_each) for engine in self.readers))

    def sync(self, weights, after_each=None):
        """Asserts that every reader gets exactly these weights."""
        outcomes = self.attempt(weights, after_each)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        for received in outcomes[len(self.trainers) :]:
            self.assert_same(received, weights)
        for engine in self.trainers + self.readers:
            engine.finalize()

    @staticmethod
    def assert_same(received, weights):
        import torch

        def bits(tensor):
            values = tensor.detach().resolve_conj().resolve_neg().cpu()
            if not values.is_contiguous():
                values = values.contiguous()
            return values.as_strided([values.numel()], [1]).view(torch.uint8)

        def headings(pairs):
            return [(name, tensor.dtype, tensor.shape) for name, tensor in pairs]

        assert headings(received) == headings(weights)
        for (name, got), (_, sent) in zip(received, weights, strict=True):
            assert torch.equal(bits(got), bits(sent)), name


@pytest.fixture(autouse=True)
def _own_sockets_only(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("WPI_")]:
        monkeypatch.delenv(variable)
    # Without this, a missing driver would be looked for on a TCP port that is not the test's.
    monkeypatch.setenv("WPI_FORCE_UNIX_SOCKET", "1")


@pytest.fixture
def machine(monkeypatch):
    # pytest's own folders are too long for a Unix socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp") as root, ExitStack() as stack:
        yield Machine(Path(root), stack, monkeypatch)


@pytest.fixture
def two_nodes(machine):
    machine.start(0)
    machine.start(1)
    return machine


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    threads = module.get_num_threads()
    module.set_num_threads(1)  # torch's pool spins, which starves the drivers' threads
    yield module
    module.set_num_threads(threads)


@pytest.fixture
def model(torch):
    """``model(seed)``: about 14 MiB, so it takes many turns through a 4 MiB buffer."""

    def weights(seed, sizes=(5, 300_000, 1_400_001, 7, *[150_000] * 12)):
        generator = torch.Generator().manual_seed(seed)
        return [(f"w{n}", torch.rand(size, generator=generator)) for n, size in enumerate(sizes)]

    return weights
