"""Weight sync speed and memory: from one process's tensors into another's, the whole life cycle included.

    python benchmarks/wpi.py speed      # beside one copy_, and verl's shared-memory buckets (0.7.1 or later)
    python benchmarks/wpi.py shapes     # 10,000 small tensors beside a few large ones
    python benchmarks/wpi.py memory     # extra memory, also at ten times the model
    python benchmarks/wpi.py ray        # beside the object-store engine, all in Ray actors

Needs torch and grpcio. Each process uses one torch thread, as a Ray worker does.
"""

import argparse
import asyncio
import importlib.util
import multiprocessing
import pkgutil
import re
import statistics
import subprocess
import sys
import tempfile
import time
import types
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

MIB = 1 << 20
BUFFER = 256 * MIB
WPI = "verl_compat_adapters.wpi:WPICheckpointEngine"
OBJECT_STORE = "verl_compat.weight_sync.object_store:ObjectStoreEngine"

# Tensor sizes in bytes; each model has 1 GiB. A layer is two norms, q, k, v, o and three MLP matrices.
LAYER = [4096, 4096, *(size * MIB for size in (8, 2, 2, 8, 24, 24, 24))]
MODELS = {
    "transformer": [104 * MIB - 20 * 4096, *LAYER * 10],
    "16 large": [64 * MIB] * 16,
    "2 beyond the buffer": [512 * MIB] * 2,
    "10,000 small": [107_374] * 10_000,
}


class Worker:
    """One side of a sync. The sender's tensors hold a number that changes at every step."""

    def __init__(self):
        torch.set_num_threads(1)
        self.loop = asyncio.new_event_loop()
        self.tensors, self.twins = {}, {}

    def load(self, model):
        self.tensors, self.twins = {}, {}
        self.tensors = {f"w{n}": torch.zeros(size // 2, dtype=torch.bfloat16) for n, size in enumerate(MODELS[model])}

    def mark(self, step):
        for tensor in self.tensors.values():
            tensor[0] = tensor[-1] = step

    def marked(self, step):
        return all(tensor[0] == step and tensor[-1] == step for tensor in self.tensors.values())

    def build(self, engine, **settings):
        self.engine = pkgutil.resolve_name(engine)(bucket_size=BUFFER, **settings)

    def call(self, method, **kwargs):
        return getattr(self.engine, method)(**kwargs)

    def send(self, repeats):
        weights = (weight for _ in range(repeats) for weight in self.tensors.items())
        self.loop.run_until_complete(self.engine.send_weights(weights))

    def receive(self):
        async def consume():
            async for name, tensor in self.engine.receive_weights():
                self.tensors[name].copy_(tensor)

        self.loop.run_until_complete(consume())

    def time_copy(self):
        if not self.twins:
            self.twins = {name: tensor.clone() for name, tensor in self.tensors.items()}
        began = time.perf_counter()
        for name, tensor in self.tensors.items():
            self.twins[name].copy_(tensor)
        return time.perf_counter() - began

    def send_buckets(self, address):
        sender = verl_buckets().BucketedWeightSender(address, BUFFER // MIB, use_shm=True)
        self.loop.run_until_complete(sender.async_send_weights(self.tensors.items()))

    def receive_buckets(self, address):
        def consume(weights, *_):
            for name, tensor in weights:
                self.tensors[name].copy_(tensor)

        verl_buckets().BucketedWeightReceiver(address, torch.device("cpu"), use_shm=True).receive_weights(consume)

    def memory(self, field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def reset_peak(self):
        Path("/proc/self/clear_refs").write_text("5")
        return self.memory("VmRSS")


def verl_buckets():
    """verl's own module, loaded by path since its package needs vLLM, with its GPU calls made no-ops."""
    if "buckets" not in sys.modules:
        import verl

        path = Path(verl.__file__).parent / "workers/rollout/vllm_rollout/bucketed_weight_transfer.py"
        spec = importlib.util.spec_from_file_location("buckets", path)
        module = sys.modules["buckets"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        idle = dict.fromkeys(["synchronize", "ipc_collect", "empty_cache"], lambda: None)
        module.get_torch_device = lambda: types.SimpleNamespace(**idle)
    return sys.modules["buckets"]


def serve(pipe):
    worker = Worker()
    while order := pipe.recv():
        method, args, kwargs = order
        pipe.send(getattr(worker, method)(*args, **kwargs))


@contextmanager
def process():
    """``start(method, ...)`` has the worker begin, and returns a function that waits for the result."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,))
    child.start()
    theirs.close()

    def start(method, *args, **kwargs):
        ours.send((method, args, kwargs))
        return ours.recv

    try:
        yield start
    finally:
        child.kill()
        child.join()


def actor():
    import ray

    handle = ray.remote(Worker).remote()

    def start(method, *args, **kwargs):
        result = getattr(handle, method).remote(*args, **kwargs)
        return lambda: ray.get(result)

    return start


@contextmanager
def driver():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "verl_compat", "wpi-driver", "--memory", "host", "--socket-dir", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
            running.stdout.readline()
            try:
                yield folder
            finally:
                running.terminate()


def wait(*results):
    return [result() for result in results]


class Pair:
    def __init__(self, sender, reader, folder):
        self.sender, self.reader, self.folder = sender, reader, folder

    def both(self, method, *args):
        return wait(self.sender(method, *args), self.reader(method, *args))

    def use(self, engine, **settings):
        if engine == WPI:
            settings["socket_dir"] = self.folder
        self.engine = pkgutil.resolve_name(engine)
        wait(self.sender("build", engine, is_master=True, **settings), self.reader("build", engine, **settings))

    def sync(self, repeats=1):
        topology = self.engine.build_topology(1, 1, self.both("call", "prepare"))
        sending, reading = ({key: values[0] for key, values in side.items()} for side in topology)
        wait(self.sender("call", "init_process_group", **sending), self.reader("call", "init_process_group", **reading))
        wait(self.sender("send", repeats), self.reader("receive"))
        self.both("call", "finalize")

    def sync_buckets(self):
        address = f"ipc://{self.folder}/buckets"
        wait(self.sender("send_buckets", address), self.reader("receive_buckets", address))

    def report(self, label, sync, runs):
        """Each run is paired with a copy_ just before it, so that both meet the same load."""
        copies, syncs = [], []
        for step in range(1, runs + 2):
            wait(self.sender("mark", step), self.reader("mark", 0))
            copies.append(self.sender("time_copy")())
            began = time.perf_counter()
            sync()
            syncs.append(time.perf_counter() - began)
            assert self.reader("marked", step)(), f"{label} delivered wrong weights"
        copy, later = statistics.median(copies[1:]), statistics.median(syncs[1:])
        print(
            f"{label:<34}{later:6.3f} s {1 / later:5.2f} GiB/s  {copy / later:4.2f} of copy_ ({copy:.3f} s);"
            f"  first sync {syncs[0]:.3f} s",
            flush=True,
        )

    def report_ceiling(self, runs):
        """A sync with views is two copies side by side, so it can beat this only by way of the caches."""
        rounds = [(self.sender("time_copy")(), max(self.both("time_copy"))) for _ in range(runs + 1)]
        alone, together = (statistics.median(times[1:]) for times in zip(*rounds, strict=True))
        label = "one copy_ in each process at once"
        print(f"{label:<34}{together:6.3f} s {1 / together:5.2f} GiB/s  {alone / together:4.2f} of copy_")

    def report_wpi(self, model, runs):
        self.both("load", model)
        for label, zero_copy in ("wpi zero_copy", True), ("wpi", False):
            self.use(WPI, zero_copy=zero_copy)
            self.report(f"{model}: {label}", self.sync, runs)

    def report_memory(self, model):
        self.both("load", model)
        print(f"{model}: buffer {BUFFER // MIB} MiB, largest tensor {max(MODELS[model]) / MIB:.0f} MiB")
        for zero_copy in True, False:
            for repeats in 1, 10:
                self.use(WPI, zero_copy=zero_copy)
                before = self.both("reset_peak")
                self.sync(repeats)
                sender, reader = (
                    (peak - rss) / MIB for peak, rss in zip(self.both("memory", "VmHWM"), before, strict=True)
                )
                print(
                    f"  zero_copy={zero_copy!s:<5} {repeats:2} GiB: peak growth {sender:.0f} MiB in the sender and "
                    f"{reader:.0f} MiB in the reader; both count the shared buffer"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("topic", choices=["speed", "shapes", "memory", "ray"])
    parser.add_argument("--runs", type=int, default=9, help="syncs after the first; the median is reported")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(driver())
        if options.topic == "ray":
            from verl_compat.testing import cpu_cluster

            stack.enter_context(cpu_cluster(gpus=0))
            pair = Pair(actor(), actor(), folder)
        else:
            pair = Pair(stack.enter_context(process()), stack.enter_context(process()), folder)
        if options.topic == "memory":
            pair.report_memory("transformer")
        elif options.topic == "shapes":
            for model in "10,000 small", "16 large", "2 beyond the buffer":
                pair.report_wpi(model, options.runs)
        else:
            pair.report_wpi("transformer", options.runs)
        if options.topic == "speed":
            pair.report_ceiling(options.runs)
        if options.topic == "speed" and importlib.util.find_spec("verl"):
            pair.report("transformer: verl's shm buckets", pair.sync_buckets, options.runs)
        if options.topic == "ray":
            pair.use(OBJECT_STORE)
            pair.report("transformer: object store", pair.sync, options.runs)


if __name__ == "__main__":
    main()
