"""Imports verl once and forks Ray's workers, which would each spend ten seconds on the same imports."""

from __future__ import annotations

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from verl_compat.cluster.environment import EXTERNAL_MODULES, split_modules
from verl_compat.installed import lookup
from verl_compat.installed.source import KEPT
from verl_compat.testing import engines
from verl_compat.testing.launcher import SOCKET_NAME, enter_disk

PRELOADED = (
    "verl.trainer.main_ppo",
    "verl.trainer.ppo.v1",
    "verl.experimental.agent_loop",
    "verl.experimental.reward_loop",
    "verl.workers.fsdp_workers",
    "verl.workers.engine_workers",
    "verl.checkpoint_engine",
    "verl_compat.testing.backend.replica",
    "transformers.models.qwen2.modeling_qwen2",
)


@contextmanager
def running(folder: Path, kept: Path | None = None) -> Iterator[None]:
    """Run the server. Workers that are asked for while it is still importing wait for it."""
    variables = {**os.environ, **({KEPT: str(kept)} if kept else {})}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / SOCKET_NAME))
        listener.listen(128)
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            # Older Rays read these once, at import, and a worker stops if they were empty then. This job id
            # means "the job of my first task", and the process is one that a worker must not outlive.
            # Ray limits a worker's threads in the same way, but too late for a torch that is imported here.
            env={**variables, "RAY_JOB_ID": "ffffffff", "RAY_RAYLET_PID": str(os.getpid()), "OMP_NUM_THREADS": "1"},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    with server:
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _preload() -> None:
    if KEPT in os.environ:
        importlib.import_module("verl_compat.kept_verl.autoload")
    from verl_compat.testing.backend import patches, vllm_plugin

    patches.install(training=True)
    for name in PRELOADED:
        if not name.startswith("verl.") or lookup.exists(name):
            # A worker that needs a module with a missing dependency reports that itself.
            with suppress(ImportError):
                importlib.import_module(name)
    if engines.is_installed("vllm"):
        vllm_plugin.preload()


@contextmanager
def _rays_generator_unused() -> Iterator[None]:
    """An actor class would seed it. On older Rays all forks would then draw the same ids, for workers too."""
    from ray import ActorClassID

    ids = SimpleNamespace(from_random=lambda: ActorClassID(os.urandom(ActorClassID.size())))
    with mock.patch("ray.actor.ActorClassID", ids):
        yield


def _accept_in_fork(listener: socket.socket) -> socket.socket:
    """Serve until the owner closes our input. Returns only in a fork, with its launcher's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os.killpg(0, signal.SIGKILL)
    raise SystemExit


def _become_worker(launcher: socket.socket) -> None:
    import numpy
    import torch

    _, outputs, _, _ = socket.recv_fds(launcher, 1, 2)
    for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(source, target)
        os.close(source)
    with launcher.makefile() as stream:
        request = json.loads(stream.readline())
    if request["environment"].get(KEPT) != os.environ.get(KEPT):
        # This process has another verl than the job's, so the launcher must start a plain worker.
        os._exit(0)
    os.environ.clear()
    os.environ.update(request["environment"])
    enter_disk()
    sys.path[:0] = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p not in sys.path]
    numpy.random.seed()
    torch.seed()
    # A job may name more modules than the cluster did. If one fails here, the launcher starts a plain worker.
    for name in split_modules(os.environ.get(EXTERNAL_MODULES)):
        importlib.import_module(name)

    def exit_with_launcher() -> None:
        with suppress(OSError):
            launcher.recv(1)
        os._exit(1)

    launcher.sendall(b".")
    threading.Thread(target=exit_with_launcher, daemon=True).start()
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    with _rays_generator_unused():
        _preload()
    sys.stdout.flush()
    # The collector then leaves the imported objects alone: forks share their pages, and collect quickly.
    gc.freeze()
    gc.enable()
    _become_worker(_accept_in_fork(socket.socket(fileno=int(sys.argv[1]))))
