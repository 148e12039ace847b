"""A client of the node's WPI driver. Every call blocks, and has a deadline."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from verl_compat.errors import WeightSyncError

from . import names
from .plan import Place
from .schema import SCHEMA
from .settings import Settings, is_on

logger = logging.getLogger(__name__)

# No proxy stands between a worker and its own node. A shared subchannel would keep its backoff after a restart.
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_UNSTAGE_TIMEOUT = 5.0


def driver_endpoint(settings: Settings) -> str:
    if address := os.environ.get("WPI_DRIVER_ADDRESS", "").strip():
        return address
    path = settings.folder / names.GRPC_SOCKET
    if is_on("WPI_FORCE_UNIX_SOCKET") or path.exists():
        return f"unix:{path}"
    return f"localhost:{settings.driver_port}"


class DriverClient:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._closed = threading.Event()
        self._notices: list[Notices] = []
        self._connect()

    def stage(self, claim: str, buffer_id: str, size: int, gpu: int, replacing: Iterable[str] = ()) -> None:
        """Has the driver hold a buffer on ``gpu``, once it has released the claims ``replacing``.

        Waits for a driver that is starting.
        """
        timeout = self._settings.driver_timeout
        # Shard n lives on GPU n, which is the only way to choose a buffer's GPU.
        request = {"buffer_id": buffer_id, "size_bytes": size, "shard_index": gpu, "total_shards": gpu + 1}
        for retrying in self._attempts():
            if retrying:
                self._channel.close()
                self._connect()
            try:
                # A Stage whose answer was lost has counted, and a claim is only ever released once.
                for old in [*replacing, claim] if retrying else replacing:
                    self._call("NodeUnstageWeight", timeout, claim_id=old)
                self._call("NodeStageWeight", timeout, claim_id=claim, **request)
                return
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise self._failure(f"stage {size >> 20} MiB as {buffer_id}", error) from None
        raise WeightSyncError(
            f"No WPI driver answered at {self.endpoint} within {self._settings.driver_timeout:g} s "
            f"(socket_dir is {self._settings.folder}). Check that the node's driver runs and that its "
            "sockets are mounted, or start `verl-compat wpi-driver --socket-dir DIR`."
        )

    def unstage(self, claim: str) -> None:
        try:
            self._call("NodeUnstageWeight", min(_UNSTAGE_TIMEOUT, self._settings.driver_timeout), claim_id=claim)
        except grpc.RpcError as error:
            raise self._failure(f"release the claim {claim}", error) from None

    def propagate(self, buffer_id: str, targets: Sequence[Place], length: int) -> None:
        """Starts copying the buffer's first ``length`` bytes. They may land after this returns."""
        nodes = list(dict.fromkeys(target.node for target in targets))
        # A driver without shards ignores the assignments and broadcasts the whole buffer to the nodes.
        assignments = [
            {"target_node_id": node, "shard_index": gpu, "target_gpu_id": gpu, "length_bytes": length}
            for node, gpu in targets
        ]
        request = {"target_node_ids": nodes, "mode": "SCATTER", "shard_assignments": assignments}
        try:
            self._call("NodePropagate", self._settings.timeout, buffer_id=buffer_id, **request)
        except grpc.RpcError as error:
            raise self._failure(f"send {buffer_id} to {', '.join(nodes)}", error) from None

    def open_buffer(self, buffer_id: str, gpu: int) -> tuple[str, int]:
        """The driver's full name for the buffer staged on ``gpu``, and a descriptor of its memory."""
        folder, sharded = self._settings.folder, names.shard_id(buffer_id, gpu)
        for _ in self._attempts():
            # All drivers report one version. One without shards shows itself by the socket that it makes.
            if (descriptor := self._fetch(sharded, gpu)) is not None:
                return sharded, descriptor
            if (descriptor := self._fetch(buffer_id, 0)) is not None:
                if gpu == 0:
                    return buffer_id, descriptor
                os.close(descriptor)
                raise WeightSyncError(
                    f"The WPI driver at {self.endpoint} has no shards, so it keeps {buffer_id} on GPU 0, and "
                    f"this worker has GPU {gpu}. The copy that it offers is never refreshed. Update the driver."
                )
        raise WeightSyncError(
            f"No descriptor came from {names.descriptor_socket(folder, sharded)} within "
            f"{self._settings.driver_timeout:g} s. The driver may have restarted, socket_dir may not be its folder, "
            "or two nodes may have the same WPI_NODE_IP."
        )

    def listen(self, buffer_id: str) -> Notices:
        path = names.notify_socket(self._settings.folder, buffer_id)
        for _ in self._attempts():
            with suppress(FileNotFoundError, ConnectionError, BlockingIOError):
                self._notices.append(notices := Notices(self._dial(path), path))
                if self._closed.is_set():  # the sync was cancelled meanwhile
                    notices.close()
                return notices
        raise WeightSyncError(f"Nothing listened at {path} within {self._settings.driver_timeout:g} s.")

    def close(self) -> None:
        """Also ends the calls that other threads are in."""
        self._closed.set()
        self._channel.close()
        for notices in self._notices:
            notices.close()

    def _connect(self) -> None:
        self.endpoint = driver_endpoint(self._settings)
        self._channel = grpc.insecure_channel(self.endpoint, _CHANNEL_OPTIONS)
        self._stub = SCHEMA.stub("NodeService", self._channel)

    def _call(self, method: str, timeout: float, **request: Any) -> None:
        logger.debug("RPC %s to %s: %s", method, self.endpoint, request)
        getattr(self._stub, method)(SCHEMA.message(f"{method}Request")(**request), timeout=timeout)

    def _failure(self, action: str, error: grpc.RpcError) -> WeightSyncError:
        details = error.details() or "no reason given; a driver that finds no GPU answers like this"
        return WeightSyncError(f"The WPI driver at {self.endpoint} did not {action}: {error.code().name} ({details}).")

    def _attempts(self) -> Iterator[int]:
        """Counts from 0, with growing pauses, until the driver's deadline."""
        deadline, attempt = time.monotonic() + self._settings.driver_timeout, 0
        yield attempt
        while (left := deadline - time.monotonic()) > 0:
            if self._closed.wait(min(left, 0.5, 0.002 * 2 ** min(attempt, 8))):
                return
            attempt += 1
            yield attempt

    def _dial(self, path: Path) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(self._settings.driver_timeout)
            connection.connect(str(path))
        except OSError:
            connection.close()
            raise
        return connection

    def _fetch(self, buffer_id: str, gpu: int) -> int | None:
        """None if the buffer is not served yet: sockets appear after Stage returns, and outlive Unstage."""
        path = names.descriptor_socket(self._settings.folder, buffer_id)
        try:
            with self._dial(path) as connection:
                connection.sendall(f"GPU={gpu}\n".encode())
                reply, descriptors, _, _ = socket.recv_fds(connection, 256, 1)
        except (FileNotFoundError, ConnectionError, BlockingIOError):
            return None
        except OSError as error:
            raise WeightSyncError(f"No descriptor came from {path}: {error}.") from None
        logger.debug("Asked %s for GPU %d: reply %r, descriptors %s", path, gpu, reply, descriptors)
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            return descriptors[0]
        if reply:
            raise WeightSyncError(f"{path} answered {reply!r} and sent no descriptor for GPU {gpu}.")
        return None


class Notices:
    """Reads a buffer's notify socket, in a thread because a listener that lags stalls the driver.

    READY has no number, and drivers miss, merge and replay it. It is a reason to look at the buffer, no more.
    """

    def __init__(self, connection: socket.socket, path: Path) -> None:
        self.path = path
        self.hung_up = False
        self._connection = connection
        self._connection.settimeout(None)
        self._ready = threading.Event()
        self._thread = threading.Thread(target=self._read, name="wpi-notices", daemon=True)
        self._thread.start()

    def wait(self, timeout: float) -> None:
        if self._ready.wait(timeout):
            self._ready.clear()

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._connection.close()

    def _read(self) -> None:
        with suppress(OSError), self._connection.makefile("rb") as lines:
            while line := lines.readline(256):
                logger.debug("Notice from %s: %r", self.path, line)
                if line == b"UPDATING\n":
                    self._connection.sendall(b"ACK\n")
                elif line == b"READY\n":
                    self._ready.set()
        self.hung_up = True
        self._ready.set()
