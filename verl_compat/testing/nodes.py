"""Starts Ray's own processes. `ray.init` cannot do it offline, so this is the one user of Ray's internals."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray._raylet
from ray._private.node import Node
from ray._private.parameter import RayParams

from verl_compat.testing import launcher

LOOPBACK = "127.0.0.1"
# verl reserves CPUs that it never uses: three for a rank, ten for each half of a fully async job.
CLAIMED_CPUS = 64
OBJECT_STORE_BYTES = 300 << 20
# Older Rays ask the first, and newer ones the second.
_NO_DASHBOARD_PACKAGES: dict[str, Any] = {
    "check_dashboard_dependencies_installed": lambda: False,
    "get_dashboard_dependency_error": ImportError,
}


class OfflineNode(Node):
    def start_api_server(self, **_: object) -> None:
        """Start nothing.

        Even with the dashboard and usage statistics off, that process asks the cloud metadata addresses
        where it runs, and tells Ray's makers that statistics are off.
        """


@contextmanager
def local_nodes(
    layout: Sequence[Mapping[str, float]], folder: Path, disks: Mapping[int, Path], *, client: bool
) -> Iterator[tuple[str, Path]]:
    """Run one node for each mapping of resources. Yields the address for a driver, and the log folder.

    `disks` has the folder of each node that has its own. With `client`, the address is that of a Ray Client server.
    """
    with ExitStack() as stack:
        # Ray read its variables for these when it was imported.
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        stack.enter_context(mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True))
        _forget_token()
        port = _free_port() if client else None
        head = stack.enter_context(_node(layout[0], folder, None, disks.get(0), port))
        for index, resources in enumerate(layout[1:], 1):
            stack.enter_context(_node(resources, folder, head.gcs_address, disks.get(index)))
        yield f"ray://{LOOPBACK}:{port}" if client else head.gcs_address, Path(head.get_logs_dir_path())


@contextmanager
def added_node(resources: Mapping[str, float], address: str, folder: Path) -> Iterator[None]:
    """Run one more node in the cluster at `address`, whose files are in `folder`."""
    with _node(resources, folder, address):
        yield


@contextmanager
def _node(
    resources: Mapping[str, float],
    folder: Path,
    address: str | None,
    disk: Path | None = None,
    client_port: int | None = None,
) -> Iterator[Node]:
    # Looking for TPUs would also ask a metadata address.
    custom = {"TPU": 0, **resources}
    parameters = RayParams(
        gcs_address=address,
        node_ip_address=LOOPBACK,
        num_cpus=custom.pop("CPU", CLAIMED_CPUS),
        num_gpus=custom.pop("GPU", 0),
        resources=custom,
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=str(folder),
        include_dashboard=False,
        include_log_monitor=address is None,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        setup_worker_path=launcher.__file__,
        ray_client_server_port=client_port,
    )
    # Made in two steps so that a node which fails half way can still be stopped.
    node = OfflineNode.__new__(OfflineNode)
    try:
        # The node's agent then runs as in a minimal install of Ray: without servers or metrics.
        with (
            mock.patch.multiple("ray._private.utils", create=True, **_NO_DASHBOARD_PACKAGES),
            mock.patch.dict(os.environ, {launcher.OWN_DISK: str(disk)} if disk else {}),
        ):
            node.__init__(parameters, head=address is None, shutdown_at_exit=False)  # type: ignore[misc]
        yield node
    finally:
        _stop(node)


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _stop(node: Node) -> None:
    """Stop the node's processes, and the workers and agents that would outlive them for a while."""
    descendants = []
    for started in getattr(node, "all_processes", {}).values():
        for info in started:
            with suppress(psutil.NoSuchProcess):
                descendants += psutil.Process(info.process.pid).children(recursive=True)
    if hasattr(node, "removal_lock"):
        node.kill_all_processes(check_alive=False, wait=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _forget_token() -> None:
    """Make this process read its token again, as the nodes will. Older Rays have no tokens."""
    if loader := getattr(ray._raylet, "AuthenticationTokenLoader", None):
        loader.instance().reset_cache()
