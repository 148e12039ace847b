"""The embedded driver: WPI's node protocol for one machine, on Unix sockets."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from verl_compat import ConfigError, WeightSyncError, __version__

from . import names
from .client import SCHEMA, Capability
from .driver_memory import Allocation, Memory

logger = logging.getLogger(__name__)

_PEER_SOCKET = "wpi-peer.sock"
_REQUEST_TIMEOUT = 60.0
_PEER_TIMEOUT = 60.0


@dataclass
class Buffer:
    allocation: Allocation
    claims: set[str] = field(default_factory=set)
    subscribers: list[socket.socket] = field(default_factory=list)
    #: The peer's memory that last filled it, which stays mapped for the next copy.
    source: Allocation | None = None


class Driver:
    """Serves inside ``with``. ``peers`` gives the socket folder of the driver that stands for each other node.

    Any other node address means this driver. ``port`` also serves gRPC on 127.0.0.1.
    """

    def __init__(
        self, folder: Path, memory: Memory, peers: Mapping[str, Path] | None = None, port: int | None = None
    ) -> None:
        self.folder = folder.absolute()
        self.port = port
        self.buffers: dict[str, Buffer] = {}
        self._memory = memory
        self._peers = dict(peers or {})
        self._lock = threading.RLock()

    def __enter__(self) -> Driver:
        if problem := names.naming_problem(self.folder, "wpi"):
            raise ConfigError(f"The driver cannot serve in {self.folder}: {problem}.")
        with ExitStack() as started:
            self._take_folder(started)
            self._remove_leftovers()
            started.callback(self._remove_leftovers)
            started.callback(self.buffers.clear)
            self._listeners = started.enter_context(Listeners())
            self._listeners.add(self.folder / _PEER_SOCKET, self._serve_peer)
            self._serve_grpc(started)
            self._started = started.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._started.close()

    def GetPluginInfo(self, request: Message, context: grpc.ServicerContext) -> Message:
        return SCHEMA.message("GetPluginInfoResponse")(name="wpi-driver", vendor_version=__version__)

    def GetPluginCapabilities(self, request: Message, context: grpc.ServicerContext) -> Message:
        return SCHEMA.message("GetPluginCapabilitiesResponse")(capabilities=[{"capability": Capability.ANY_TARGETS}])

    def NodeStageWeight(self, request: Any, context: grpc.ServicerContext) -> Message:
        sharded = request.shard_index >= 0 and request.total_shards > 0
        buffer_id = names.shard_id(request.buffer_id, request.shard_index) if sharded else request.buffer_id
        if request.source_path or not request.size_bytes:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "give a size_bytes, and no source_path")
        if problem := names.naming_problem(self.folder, buffer_id):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        with _reported(context):
            self.stage(request.claim_id, buffer_id, request.size_bytes, request.shard_index if sharded else 0)
        return SCHEMA.message("NodeStageWeightResponse")()

    def NodeUnstageWeight(self, request: Any, context: grpc.ServicerContext) -> Message:
        logger.debug("Unstage %s", request.claim_id)
        with self._lock:
            for buffer_id, buffer in list(self.buffers.items()):
                buffer.claims.discard(request.claim_id)
                if not buffer.claims:
                    self.free(buffer_id)
        return SCHEMA.message("NodeUnstageWeightResponse")()

    def NodeRegisterWeight(self, request: Any, context: grpc.ServicerContext) -> Message:
        with _reported(context, grpc.StatusCode.NOT_FOUND):
            self._staged(request.buffer_id)
        handle = str(names.descriptor_socket(self.folder, request.buffer_id))
        return SCHEMA.message("NodeRegisterWeightResponse")(dma_buf_handle=handle)

    def NodeTranslateAndMap(self, request: Any, context: grpc.ServicerContext) -> Message:
        with self._lock:
            claimed = [buffer_id for buffer_id, buffer in self.buffers.items() if request.claim_id in buffer.claims]
        if not claimed:
            context.abort(grpc.StatusCode.NOT_FOUND, f"no buffer has the claim {request.claim_id}")
        path = names.descriptor_socket(self.folder, claimed[0])
        return SCHEMA.message("NodeTranslateAndMapResponse")(device_path=str(path))

    def NodePropagate(self, request: Any, context: grpc.ServicerContext) -> Message:
        with _reported(context):
            source = self._staged(request.buffer_id)
            self.notify(request.buffer_id, b"PRE_UPDATE\n")
            for node, buffer_id, offset, length in _transfers(request, source.size):
                logger.debug("Propagate %d bytes of %s to %s on %s", length, request.buffer_id, buffer_id, node)
                if node in self._peers:
                    self._hand_to_peer(node, source, buffer_id, offset, length)
                elif buffer_id == request.buffer_id:
                    raise WeightSyncError(f"{node} is no --peer of this driver, so {buffer_id} is its own target")
                else:
                    self.land(source, buffer_id, offset, length)
            self.notify(request.buffer_id, b"READY\n")
        return SCHEMA.message("NodePropagateResponse")()

    def stage(self, claim: str, buffer_id: str, size: int, shard: int) -> None:
        logger.debug("Stage %d bytes as %s for %s", size, buffer_id, claim)
        with self._lock:
            if (buffer := self.buffers.get(buffer_id)) is None:
                buffer = Buffer(self._memory.allocate(size, shard))
                self.open_sockets(buffer_id)
                self.buffers[buffer_id] = buffer
            elif buffer.allocation.size != size:
                raise WeightSyncError(f"{buffer_id} is staged with {buffer.allocation.size} bytes, not {size}")
            buffer.claims.add(claim)

    def free(self, buffer_id: str) -> None:
        self._listeners.remove(names.descriptor_socket(self.folder, buffer_id))
        self._listeners.remove(names.notify_socket(self.folder, buffer_id))
        for subscriber in self.buffers.pop(buffer_id).subscribers:
            _hang_up(subscriber)

    def open_sockets(self, buffer_id: str) -> None:
        path = names.descriptor_socket(self.folder, buffer_id)
        self._listeners.add(path, lambda connection: self.serve_descriptor(buffer_id, connection))
        path = names.notify_socket(self.folder, buffer_id)
        self._listeners.add(path, lambda connection: self.subscribe(buffer_id, connection))

    def serve_descriptor(self, buffer_id: str, connection: socket.socket) -> None:
        request = connection.recv(64)
        with suppress(WeightSyncError):  # to hang up is the protocol's "not staged"
            allocation = self._staged(buffer_id)
            # The real drivers answer for another GPU with a copy that they never refresh.
            if allocation.gpu is not None and request != b"GPU=%d\n" % allocation.gpu:
                connection.sendall(b"ERROR_RELOCATION_FAILED\n")
            else:
                socket.send_fds(connection, [b"OK\n"], [allocation.descriptor])

    def subscribe(self, buffer_id: str, connection: socket.socket) -> None:
        with self._lock:
            if buffer_id not in self.buffers:
                return
            subscribers = self.buffers[buffer_id].subscribers
            connection.setblocking(True)
            subscribers.append(connection)
        try:
            while connection.recv(64):
                pass
        finally:
            with self._lock:
                subscribers.remove(connection)

    def notify(self, buffer_id: str, line: bytes) -> None:
        with self._lock:
            for subscriber in self.buffers[buffer_id].subscribers if buffer_id in self.buffers else ():
                with suppress(OSError):  # one that has gone, or does not read, holds nobody up
                    subscriber.send(line, socket.MSG_DONTWAIT)

    def land(self, source: Allocation, buffer_id: str, offset: int, length: int) -> None:
        target = self._staged(buffer_id)
        if offset + length > min(source.size, target.size):
            raise WeightSyncError(f"{buffer_id} has {target.size} bytes, and the transfer ends at {offset + length}")
        self.notify(buffer_id, b"PRE_UPDATE\n")
        self._memory.copy(source, target, offset, length)
        self.notify(buffer_id, b"READY\n")

    def _staged(self, buffer_id: str) -> Allocation:
        with self._lock:
            if (buffer := self.buffers.get(buffer_id)) is None:
                raise WeightSyncError(f"{buffer_id} is not staged on the driver in {self.folder}")
            return buffer.allocation

    def _hand_to_peer(self, node: str, source: Allocation, buffer_id: str, offset: int, length: int) -> None:
        """The peer gets the source's descriptor and does the copy."""
        path = self._peers[node] / _PEER_SOCKET
        order = json.dumps([source.size, source.gpu, source.token, buffer_id, offset, length]).encode()
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_PEER_TIMEOUT)
                connection.connect(str(path))
                socket.send_fds(connection, [order], [source.descriptor])
                answer = connection.recv(4096).decode() or "it hung up"
        except OSError as error:
            answer = str(error)
        if answer != "OK":
            raise WeightSyncError(f"the driver of {node} at {path} failed: {answer}")

    def _serve_peer(self, connection: socket.socket) -> None:
        order, descriptors, _, _ = socket.recv_fds(connection, 4096, 1)
        for descriptor in descriptors:
            size, gpu, token, buffer_id, *part = json.loads(order)
            source = Allocation(descriptor, size, gpu, token)
            if buffer := self.buffers.get(buffer_id):
                source = buffer.source = buffer.source if buffer.source and buffer.source.token == token else source
            try:
                self.land(source, buffer_id, *part)
            except (WeightSyncError, OSError) as error:
                connection.sendall(str(error).encode())
            else:
                connection.sendall(b"OK")

    def _remove_leftovers(self) -> None:
        """The sockets of a driver that was killed, and the files of claims that no driver knows any more."""
        for path in self.folder.glob(f"*{names.NOTIFY_SUFFIX}"):
            _remove_if_dead(names.descriptor_socket(self.folder, path.name.removesuffix(names.NOTIFY_SUFFIX)))
            _remove_if_dead(path)
        for path in self.folder.glob(f"*{names.CLAIM_SUFFIX}"):
            with suppress(OSError):
                path.unlink()

    def _take_folder(self, started: ExitStack) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise ConfigError(f"The driver cannot serve in {self.folder}: {error.strerror}.") from None
        started.callback(os.close, lock)
        if (status := os.fstat(lock)).st_uid != os.geteuid() or status.st_mode & 0o022:
            raise ConfigError(
                f"The driver cannot serve in {self.folder}: other users can write there, and so replace its sockets. "
                "Name a folder that does not exist yet, or one of your own after `chmod go-w`."
            )
        # gRPC would replace a running driver's socket without a word, and the real driver takes no lock.
        with socket.socket(socket.AF_UNIX) as probe:
            taken = probe.connect_ex(str(self.folder / names.GRPC_SOCKET)) == 0
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            taken = True
        if taken:
            raise ConfigError(f"Another WPI driver already serves in {self.folder}.")

    def _serve_grpc(self, started: ExitStack) -> None:
        handlers = [SCHEMA.handler(service, self) for service in ("IdentityService", "NodeService")]
        threads = started.enter_context(ThreadPoolExecutor(16, "wpi-rpc"))
        server = grpc.server(threads, handlers, options=[("grpc.so_reuseport", 0)])
        # gRPC takes no mode for its socket, and listens before a chmod could run.
        umask = os.umask(0o077)
        try:
            server.add_insecure_port(f"unix:{self.folder / names.GRPC_SOCKET}")
            if self.port is not None:
                self.port = server.add_insecure_port(f"127.0.0.1:{self.port}")
        except RuntimeError as error:
            raise ConfigError(f"The driver cannot listen: {error}") from None
        finally:
            os.umask(umask)
        server.start()
        started.callback(lambda: server.stop(None).wait())


def _transfers(request: Any, size: int) -> list[tuple[str, str, int, int]]:
    """The node, buffer, offset and length of each copy that a Propagate asks for."""
    if not request.mode:
        return [(node, request.buffer_id, 0, size) for node in request.target_node_ids]
    base = names.unsharded_id(request.buffer_id)
    return [
        (
            part.target_node_id,
            names.shard_id(base, part.shard_index) if part.shard_index >= 0 else request.buffer_id,
            part.offset_bytes,
            part.length_bytes,
        )
        for part in request.shard_assignments
    ]


@contextmanager
def _reported(context: grpc.ServicerContext, code: grpc.StatusCode = grpc.StatusCode.INTERNAL) -> Iterator[None]:
    try:
        yield
    except (WeightSyncError, OSError) as error:
        context.abort(code, str(error))


class Listeners:
    """The driver's Unix sockets. Each connection has a thread, so a silent client blocks no other."""

    def __init__(self) -> None:
        self._listeners: dict[Path, socket.socket] = {}
        self._connections: set[socket.socket] = set()

    def __enter__(self) -> Listeners:
        return self

    def __exit__(self, *failure: object) -> None:
        for path in list(self._listeners):
            self.remove(path)
        for connection in list(self._connections):
            _hang_up(connection)

    def add(self, path: Path, handler: Callable[[socket.socket], None]) -> None:
        if path.is_socket():  # left by a driver that was killed
            path.unlink()
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(str(path))
            # Before it listens: whoever can connect can read and write the buffer.
            path.chmod(0o600)
        except OSError:
            listener.close()
            raise
        listener.listen(socket.SOMAXCONN)
        self._listeners[path] = listener
        threading.Thread(target=self._accept, args=(listener, handler), daemon=True).start()

    def remove(self, path: Path) -> None:
        if listener := self._listeners.pop(path, None):
            path.unlink(missing_ok=True)
            _hang_up(listener)

    def _accept(self, listener: socket.socket, handler: Callable[[socket.socket], None]) -> None:
        with listener, suppress(OSError):
            while True:
                connection, _ = listener.accept()
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=(connection, handler), daemon=True).start()

    def _serve(self, connection: socket.socket, handler: Callable[[socket.socket], None]) -> None:
        try:
            connection.settimeout(_REQUEST_TIMEOUT)
            handler(connection)
        except OSError as error:
            logger.debug("Dropped a client: %s", error)
        finally:
            self._connections.discard(connection)
            connection.close()


def _remove_if_dead(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.setblocking(False)
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()


def _hang_up(connection: socket.socket) -> None:
    """Ends the wait of the thread that owns the socket, which then closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
