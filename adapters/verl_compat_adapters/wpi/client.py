"""A client of the node's WPI driver. Every call blocks, for a limited time."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

import grpc
from google.protobuf.message import Message

from verl_compat import WeightSyncError
from verl_compat._grpc_schema import Schema

from . import names
from .plan import Place, Plan
from .settings import Settings, is_on

logger = logging.getLogger(__name__)

SCHEMA = Schema(Path(__file__).with_name("wpi.proto"))

# No proxy stands between a worker and its own node. A shared subchannel would keep its backoff after a restart.
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_ABSENT_SHARD = 9999


class Capability(IntEnum):
    ON_THE_FLY_RESHAPING = 2
    # Ours, far from upstream's numbers: one Propagate may fill any GPUs, those of the sender's node too.
    ANY_TARGETS = 1000


def driver_endpoint(settings: Settings) -> str:
    if address := os.environ.get("WPI_DRIVER_ADDRESS", "").strip():
        return address
    path = settings.folder / names.GRPC_SOCKET
    if is_on("WPI_FORCE_UNIX_SOCKET") or path.exists():
        return f"unix:{path}"
    return f"localhost:{settings.driver_port}"


class DriverClient:
    def __init__(self, settings: Settings, endpoint: str | None = None) -> None:
        #: What GetPluginCapabilities answered to ``greet``.
        self.capabilities: set[int] = set()
        self._settings = settings
        self._fixed_endpoint = endpoint
        self._closed = threading.Event()
        self._notices: list[Notices] = []
        self._transfer: grpc.Future[object] | None = None
        self._starting_transfer = threading.Lock()
        self._connect()

    def greet(self) -> None:
        """Waits for a driver that is starting."""
        for _ in self._connections():
            try:
                call = SCHEMA.stub("IdentityService", self._channel).GetPluginCapabilities
                answer = call(self._request("GetPluginCapabilities", {}), timeout=self._settings.driver_timeout)
                self.capabilities = {entry.capability for entry in answer.capabilities}
                return
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    return
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise self._failure("list its capabilities", error) from None

    def stage(self, claim: str, buffer_id: str, size: int, gpu: int) -> None:
        """Has the driver hold a buffer on ``gpu``."""
        # Shard n lives on GPU n, which is the only way to choose a buffer's GPU.
        request = {"buffer_id": buffer_id, "size_bytes": size, "shard_index": gpu, "total_shards": gpu + 1}
        for retrying in self._connections():
            try:
                if retrying:  # a Stage whose answer was lost has counted, and a claim is only ever released once
                    self._call("NodeUnstageWeight", claim_id=claim)
                self._call("NodeStageWeight", claim_id=claim, **request)
                return
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise self._failure(f"stage {size >> 20} MiB as {buffer_id}", error) from None

    def unstage(self, claim: str) -> None:
        try:
            self._call("NodeUnstageWeight", claim_id=claim)
        except grpc.RpcError as error:
            raise self._failure(f"release the claim {claim}", error) from None

    def propagate(self, buffer_id: str, targets: Sequence[Place], length: int) -> None:
        """Starts copying the buffer's first ``length`` bytes. They may land after this returns."""
        nodes = list(dict.fromkeys(target.node for target in targets))
        try:
            self._scatter(buffer_id, nodes, targets, length)
        except grpc.RpcError as error:
            raise self._failure(f"send {buffer_id} to {', '.join(nodes)}", error) from None

    def calls_each_assignment(self, buffer_id: str, node: str) -> bool:
        """Whether the driver gives each GPU a rank of its own, where earlier ones give each node one.

        The question is a transfer to no node and to one shard that does not exist, so no bytes move. A driver
        that goes by the nodes has nothing to do. One that goes by the shards is turned away by ``node``.
        """
        try:
            self._scatter(buffer_id, [], [Place(node, _ABSENT_SHARD)], 2)
        except grpc.RpcError as error:
            # Only the text can tell: upstream's driver gives this refusal and every other failure the same code.
            return error.code() == grpc.StatusCode.INTERNAL and "rejected" in (error.details() or "")
        return False

    def start_nothing_new(self) -> None:
        """Ends the retries that other threads are in, and lets them start no transfer."""
        with self._starting_transfer:
            self._closed.set()

    def wait_for_transfer(self) -> None:
        """Returns when the driver has ended the last Propagate, however long that takes."""
        if self._transfer is not None:
            with suppress(grpc.FutureCancelledError):
                self._transfer.exception()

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
        self.endpoint = self._fixed_endpoint or driver_endpoint(self._settings)
        self._channel = grpc.insecure_channel(self.endpoint, _CHANNEL_OPTIONS)
        self._stub = SCHEMA.stub("NodeService", self._channel)

    def _connections(self) -> Iterator[int]:
        """Attempts, each on a new connection. Raises when they run out."""
        for attempt in self._attempts():
            if attempt:
                self._channel.close()
                self._connect()
            yield attempt
        raise WeightSyncError(
            f"No WPI driver answered at {self.endpoint} within {self._settings.driver_timeout:g} s "
            f"(socket_dir is {self._settings.folder}). Check that the node's driver runs and that its "
            "sockets are mounted, or start `verl-compat wpi-driver --socket-dir DIR`."
        )

    def _call(self, method: str, **request: object) -> None:
        getattr(self._stub, method)(self._request(method, request), timeout=self._settings.driver_timeout)

    def _request(self, method: str, fields: Mapping[str, object]) -> Message:
        logger.debug("RPC %s to %s: %s", method, self.endpoint, fields)
        return SCHEMA.message(f"{method}Request")(**fields)

    def _scatter(self, buffer_id: str, nodes: Sequence[str], targets: Sequence[Place], length: int) -> None:
        # A driver without shards ignores the assignments and broadcasts the whole buffer to the nodes.
        assignments = [
            {"target_node_id": node, "shard_index": gpu, "target_gpu_id": gpu, "length_bytes": length}
            for node, gpu in targets
        ]
        fields = {"buffer_id": buffer_id, "target_node_ids": nodes, "mode": "SCATTER", "shard_assignments": assignments}
        with self._starting_transfer:
            if self._closed.is_set():
                raise WeightSyncError(f"The sync of {buffer_id} was given up.")
            # With no deadline: a driver goes on after one, and only the answer tells when it is done.
            self._transfer = self._stub.NodePropagate.future(self._request("NodePropagate", fields))
        try:
            self._transfer.result(self._settings.timeout)
        except grpc.FutureTimeoutError:
            self.start_nothing_new()
            raise WeightSyncError(
                f"The WPI driver at {self.endpoint} did not send {buffer_id} within {self._settings.timeout:g} s. "
                "Check its log. The buffer stays staged until that transfer ends."
            ) from None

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
                answer, descriptors, _, _ = socket.recv_fds(connection, 256, 1)
        except (FileNotFoundError, ConnectionError, BlockingIOError):
            return None
        except OSError as error:
            raise WeightSyncError(f"No descriptor came from {path}: {error}.") from None
        logger.debug("Asked %s for GPU %d: answer %r, descriptors %s", path, gpu, answer, descriptors)
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            return descriptors[0]
        if answer:
            raise WeightSyncError(f"{path} answered {answer!r} and sent no descriptor for GPU {gpu}.")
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
        self._ready, self._at_rest = threading.Event(), threading.Event()
        self._at_rest.set()
        threading.Thread(target=self._read, name="wpi-notices", daemon=True).start()

    def wait(self, timeout: float) -> None:
        if self._ready.wait(timeout):
            self._ready.clear()

    def wait_for_transfer(self) -> None:
        """Returns when a transfer that the driver has announced has ended."""
        self._at_rest.wait()

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        with suppress(OSError), self._connection, self._connection.makefile("rb") as lines:
            while line := lines.readline(256):
                logger.debug("Notice from %s: %r", self.path, line)
                if line in (b"PRE_UPDATE\n", b"UPDATING\n"):
                    self._at_rest.clear()
                if line == b"UPDATING\n":
                    self._connection.sendall(b"ACK\n")
                elif line == b"READY\n":
                    self._at_rest.set()
                    self._ready.set()
        self.hung_up = True
        self._at_rest.set()
        self._ready.set()


class Router:
    """Groups a sync's targets into Propagate calls that this node's driver can serve."""

    def __init__(self, settings: Settings, driver: DriverClient) -> None:
        self._settings, self._driver = settings, driver
        self._has_rank_per_gpu: bool | None = None

    def rounds(self, plan: Plan, buffer_id: str) -> list[list[Place]]:
        """Each call costs the driver a communicator. May block, to ask the driver."""
        targets, wanted = plan.targets, self._settings.gpus_per_propagate
        at_home = [target for target in targets if target.node == plan.place.node]
        if at_home and not self._settings.same_node_transfers and not self._serves_any_targets(plan, buffer_id):
            raise WeightSyncError(
                f"A rollout worker has GPU {at_home[0].gpu} of the sender's node {plan.place.node}, and the WPI driver "
                "there is of a revision that may deadlock when it sends to itself. Put the rollout on other nodes, "
                "or set engine_kwargs.wpi.same_node_transfers=true if you know that this driver can."
            )
        most = max(Counter(target.node for target in targets).values(), default=1)
        per_node = min(wanted or most, most)
        if per_node > 1 and not self._serves_any_targets(plan, buffer_id):
            per_node = 1
        return _rounds(targets, per_node)

    def _serves_any_targets(self, plan: Plan, buffer_id: str) -> bool:
        capabilities = self._driver.capabilities
        if Capability.ANY_TARGETS in capabilities:
            return True
        if self._has_rank_per_gpu is None:
            # Every upstream revision gives this one answer, so only their behaviour tells them apart.
            # A driver with another answer is none that we know, and is asked for the least.
            is_upstream = capabilities == {Capability.ON_THE_FLY_RESHAPING}
            node = max((target.node for target in plan.targets), key=lambda node: node != plan.place.node)
            self._has_rank_per_gpu = is_upstream and self._driver.calls_each_assignment(buffer_id, node)
            if not self._has_rank_per_gpu and self._settings.gpus_per_propagate > 1:
                logger.warning(
                    "engine_kwargs.wpi.gpus_per_propagate=%d is lowered to 1: the WPI driver at %s does not show "
                    "that one call can fill several GPUs of a node.",
                    self._settings.gpus_per_propagate,
                    self._driver.endpoint,
                )
        return self._has_rank_per_gpu


def _rounds(targets: Sequence[Place], gpus_per_node: int) -> list[list[Place]]:
    """Groups the targets into Propagate calls, each with at most ``gpus_per_node`` on any one node."""
    calls: dict[int, list[Place]] = {}
    seen: dict[str, int] = {}
    for target in targets:
        seen[target.node] = seen.get(target.node, -1) + 1
        calls.setdefault(seen[target.node] // gpus_per_node, []).append(target)
    return list(calls.values())
