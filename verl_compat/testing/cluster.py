"""A local Ray cluster on which verl takes the CPU for its accelerator."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

from verl_compat.cluster.environment import EXTERNAL_MODULES, join_modules
from verl_compat.errors import ConfigError, VerlCompatError
from verl_compat.installed.detection import detect
from verl_compat.testing import launcher
from verl_compat.testing.backend import vllm_plugin

if TYPE_CHECKING:
    from ray.actor import ActorHandle


PLUGIN = "verl_compat.testing.backend.plugin"
PLUGINS = "plugins"
RESET_SECONDS = 60

#: Only what keeps the cluster on loopback, fits it on one small machine, or stands for a GPU. A variable that a job
#: needs does not belong here: the tests would pass, and the job would fail on a user's cluster.
ENVIRONMENT = {
    # Without this Ray swaps 127.0.0.1 for the machine's own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    # Under `uv run` Ray would upload the project and build an environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray would start one idle worker for each of the CPUs that we claim.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # On a busy machine workers must neither starve nor be given up for dead.
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
    # Compiling needs a C++ compiler, and takes longer than a whole tiny job.
    "TORCHDYNAMO_DISABLE": "1",
    # Without this vLLM opens a socket toward an outside address, to learn its own.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # Each spawned process would import vLLM anew.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # vLLM would want a NUMA node for each rank.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


class ClusterError(VerlCompatError, RuntimeError):
    """The local Ray cluster could not be started or emptied."""


class CannotMount(ClusterError):
    """This user may not give a node its own disk."""


@dataclass(frozen=True)
class CpuCluster:
    """A running cluster. `logs` holds Ray's log files until it stops."""

    address: str
    logs: Path
    #: A path that every node has. On a node of `own_disks` it holds other files than in this process.
    disk: Path = Path()
    #: By the node's index: where this process finds what that node has in `disk`.
    own_disks: Mapping[int, Path] = field(default_factory=dict)

    def servers(self) -> list[ActorHandle]:
        """Ray handles of the living inference servers, whichever process started them."""
        import ray

        from verl_compat.testing.backend.server import NAME_PREFIX

        named = ray.util.list_named_actors(all_namespaces=True)
        ours = sorted((a["name"], a["namespace"]) for a in named if a["name"].startswith(NAME_PREFIX))
        return [ray.get_actor(name, namespace) for name, namespace in ours]

    def reset(self) -> None:
        """End this process's actors and placement groups, so that the next scenario finds all GPUs free."""
        import ray

        ray.shutdown()
        _connect(self.address)
        deadline = time.monotonic() + RESET_SECONDS
        while ray.available_resources().get("GPU", 0) < ray.cluster_resources().get("GPU", 0):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"GPUs are still taken {RESET_SECONDS} s after the reset. End the detached actors and "
                    "the other processes that use this cluster."
                )
            time.sleep(0.05)


@contextmanager
def cpu_cluster(
    gpus: int = 1,
    *,
    nodes: Sequence[Mapping[str, float]] | None = None,
    fork: bool = True,
    own_disks: Collection[int] = (),
    client: bool = False,
    keep: str | os.PathLike[str] | None = None,
) -> Iterator[CpuCluster]:
    """Start Ray on loopback with `gpus` pretended GPUs, and connect this process to it.

    `nodes` replaces `gpus` with one mapping of Ray resources for each node: `[{"GPU": 1, "fast": 1}, ...]`.
    With `fork`, verl is imported once and workers are forked; without it each starts as in production.
    The nodes whose indexes are in `own_disks` each have their own `cluster.disk`, working folder and model cache.
    With `client`, this process connects through Ray Client. Child processes join the cluster through the environment.
    The workers of a job with `verl-compat run --keep VERL` are forked only if `keep` is that VERL.
    """
    layout = [{"GPU": gpus}] if nodes is None else nodes
    if not layout or any(amount < 0 for node in layout for amount in node.values()):
        raise ConfigError(f"cpu_cluster needs at least one node and no negative resource; got {list(layout)}.")
    if not set(own_disks) <= set(range(len(layout))):
        raise ConfigError(f"own_disks takes indexes of nodes, from 0 to {len(layout) - 1}; got {list(own_disks)}.")
    detect()

    from verl_compat.kept_verl.folder import locate
    from verl_compat.testing import fork_server

    kept = None if keep is None else locate(os.fspath(keep)).folder

    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise ClusterError("This process is already connected to Ray. Call ray.shutdown() before cpu_cluster().")

    # Ray would otherwise write a token into the home folder. It keeps one for life, so this is not undone.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

    with ExitStack() as stack:
        with _explained():
            # A short name: Ray's socket paths, which lie below it, are limited to 107 bytes.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vc", ignore_cleanup_errors=True)))
            disks = _make_disks(folder, own_disks)
            vllm_plugin.declare(folder / PLUGINS)
            stack.enter_context(mock.patch.object(sys, "path", [*sys.path, str(folder / PLUGINS)]))
            variables = _variables(folder)
            if disks:
                variables["HF_HUB_CACHE"] = str(folder / launcher.DISK / "hub")
            if fork:
                with _exported(variables):
                    stack.enter_context(fork_server.running(folder, kept))

        # These imports take as long as the fork server's, so the two run side by side.
        import ray

        from verl_compat.testing.backend import patches
        from verl_compat.testing.nodes import local_nodes

        # Before the variables are set: a verl imported under them would load the backend for good.
        stack.enter_context(patches.applied(training=False))
        stack.enter_context(_exported(variables))
        with _explained():
            # Ray opens its folder to every user, so that one lies inside ours, which is private.
            address, logs = stack.enter_context(local_nodes(layout, folder / "r", disks, client=client))
            os.environ["RAY_ADDRESS"] = address
            stack.callback(ray.shutdown)
            _connect(address)
        yield CpuCluster(address, logs, folder / launcher.DISK, disks)


def _connect(address: str) -> None:
    import ray

    try:
        ray.init(address=address, logging_level="warning")
    except ConnectionAbortedError:
        # Ray Client's proxy starts a process for each connection, and now and then that start fails.
        ray.shutdown()
        ray.init(address=address, logging_level="warning")


def _make_disks(folder: Path, nodes: Collection[int]) -> dict[int, Path]:
    disks = {node: folder / f"{launcher.DISK}{node}" for node in nodes}
    for disk in (folder / launcher.DISK, *disks.values()):
        disk.mkdir()
    if disks:
        trial = subprocess.run(
            [sys.executable, "-c", "import runpy, sys; runpy.run_path(sys.argv[1])['enter_disk']()", launcher.__file__],
            env={**os.environ, launcher.FOLDER: str(folder), launcher.OWN_DISK: str(disk)},
            capture_output=True,
            text=True,
        )
        if trial.returncode:
            raise CannotMount(
                "A node with its own disk needs mount rights: Linux, and root with CAP_SYS_ADMIN or user namespaces. "
                f"A trial ended with: {trial.stderr.strip().rpartition(os.linesep)[2]}"
            )
    return disks


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except CannotMount:
        raise
    except Exception as error:
        raise ClusterError(
            f"The local Ray cluster could not start: {error}\n"
            "It needs loopback networking, a short writable TMPDIR and a machine that is not overloaded."
        ) from error


def _variables(folder: Path) -> dict[str, str | None]:
    """What the cluster changes in the environment. None unsets."""
    return {
        **ENVIRONMENT,
        launcher.FOLDER: str(folder),
        "HF_DATASETS_CACHE": str(folder / launcher.DISK / "datasets"),
        EXTERNAL_MODULES: join_modules(PLUGIN, os.environ.get(EXTERNAL_MODULES)),
        # The fork server imports those modules, so it must find whatever this process can.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "VLLM_CACHE_ROOT": str(folder / "vllm"),
        # It could hide our platform plugin.
        "VLLM_PLUGINS": None,
        # Ray would join that cluster, or refuse to claim more GPUs than are visible.
        **dict.fromkeys(("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "CUDA_VISIBLE_DEVICES")),
    }


@contextmanager
def _exported(variables: Mapping[str, str | None]) -> Iterator[None]:
    def export(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    export(variables)
    try:
        yield
    finally:
        export(before)
