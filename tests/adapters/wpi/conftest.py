"""Nodes with drivers, and jobs that take verl's five steps of a sync without verl."""

import asyncio
import dataclasses
import gc
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from verl_compat_adapters.wpi import WPICheckpointEngine
from verl_compat_adapters.wpi.driver_memory import HostMemory
from verl_compat_adapters.wpi.plan import Place
from verl_compat_adapters.wpi.settings import Settings

from .drivers import CountingDriver, QuirkyDriver

MIB = 1 << 20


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
        kind = CountingDriver if variant is None else partial(QuirkyDriver, variant=variant)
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
        buffers = [buffer for driver in self.drivers.values() for buffer in list(driver.buffers.values())]
        return set().union(*(buffer.claims for buffer in buffers))

    @staticmethod
    def wait_until(condition):
        """Another process does the unstaging, once an engine is collected."""
        deadline, next_collection = time.monotonic() + 30, time.monotonic() + 0.3
        while not condition():
            assert time.monotonic() < deadline
            if time.monotonic() > next_collection:
                gc.collect()
                next_collection = time.monotonic() + 2
            time.sleep(0.01)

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
        monkeypatch.setattr(Settings, "settle_seconds", 0.1)
        machine = Machine(Path(root), stack, monkeypatch)
        yield machine
        assert [misuse for driver in machine.drivers.values() for misuse in driver.misuse] == []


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
