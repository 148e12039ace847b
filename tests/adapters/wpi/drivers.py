"""The embedded driver, made as strict as the real ones."""

import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import grpc

from verl_compat.errors import WeightSyncError
from verl_compat_adapters.wpi import names
from verl_compat_adapters.wpi.client import SCHEMA, Capability
from verl_compat_adapters.wpi.driver import Driver

MIB = 1 << 20


class CountingDriver(Driver):
    """Counts what a real driver would spend. What would harm one goes in ``misuse``.

    ``kept`` is what a real driver never gives back: two threads and two listening sockets for each allocation,
    and a descriptor for each listener until a notice to it fails. Each Propagate builds a communicator. A driver
    that saves them would keep one for each of ``routes``.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.kept, self.calls, self.routes = Counter(), Counter(), set()
        self.misuse = []
        self._in_transfer, self._stagings = [], Counter()

    def NodeStageWeight(self, request, context):
        self.calls["stage"] += 1
        return super().NodeStageWeight(request, context)

    def NodePropagate(self, request, context):
        self.calls["communicators"] += 1
        self.routes.add(tuple((part.target_node_id, part.shard_index) for part in request.shard_assignments))
        with self.transferring(request.buffer_id):
            return super().NodePropagate(request, context)

    def stage(self, claim, buffer_id, size, shard):
        self._stagings[claim] += 1
        if self._stagings[claim] > 1:
            self.misuse.append(f"the claim {claim} is repeated")
        if size % (2 * MIB):
            self.misuse.append(f"{size} bytes cannot be freed")
        with self._lock:
            if buffer_id not in self.buffers:
                self.kept.update(threads=2, descriptors=2)
            super().stage(claim, buffer_id, size, shard)

    def subscribe(self, buffer_id, connection):
        with self._lock:
            self.kept.update(descriptors=1)
        super().subscribe(buffer_id, connection)

    def land(self, source, buffer_id, offset, length):
        with self.transferring(buffer_id):
            super().land(source, buffer_id, offset, length)

    def free(self, buffer_id):
        if buffer_id in self._in_transfer:
            self.misuse.append(f"{buffer_id} is freed during a transfer")
        super().free(buffer_id)

    @contextmanager
    def transferring(self, buffer_id):
        self._in_transfer.append(buffer_id)
        try:
            yield
        finally:
            self._in_transfer.remove(buffer_id)


class QuirkyDriver(CountingDriver):
    """Adds the ways of the real ones.

    All of them: one answer to GetPluginCapabilities, sockets come late, a first staging takes no lock, Propagate
    returns before the bytes land, and the bytes land out of order. The variants:

    - early: no shards, whole-buffer broadcasts, READY alone
    - acking: like early, and it announces UPDATING and waits for ACK
    - sharded: a rank for each assignment; PRE_UPDATE and READY, merged into one write
    - fork: a rank for each node; replays READY to each new listener
    - silent: like sharded, and every notice is missed
    - unknown: like sharded, with no GetPluginCapabilities
    """

    def __init__(self, *args, variant, **kwargs):
        super().__init__(*args, **kwargs)
        self.variant = variant
        self.propagations = []
        self.acks = threading.Semaphore(0)
        self.acked = 0
        self._allocating = []

    def GetPluginCapabilities(self, request, context):
        if self.variant == "unknown":
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
        answer = [{"capability": Capability.ON_THE_FLY_RESHAPING}]
        return SCHEMA.message("GetPluginCapabilitiesResponse")(capabilities=answer)

    def NodeStageWeight(self, request, context):
        if self.variant in ("early", "acking"):
            request.total_shards = 0
        return super().NodeStageWeight(request, context)

    def NodePropagate(self, request, context):
        parts, nodes = request.shard_assignments, request.target_node_ids
        if nodes:
            self.propagations.append([(part.target_node_id, part.shard_index) for part in parts])
        if len(set(nodes)) != len(nodes):
            self.misuse.append("a target is repeated")
        if any(part.offset_bytes or part.length_bytes % 2 or not part.length_bytes for part in parts):
            self.misuse.append("a transfer has an offset, or an odd or zero length")
        if self.variant in ("early", "acking"):
            request.mode = 0
        if self.variant == "fork":
            if not nodes:
                del parts[:]
            if len(parts) > len(nodes):
                self.misuse.append("a second send to one rank never ends")
        return super().NodePropagate(request, context)

    def stage(self, claim, buffer_id, size, shard):
        if buffer_id in self.buffers:
            return super().stage(claim, buffer_id, size, shard)
        if buffer_id in self._allocating and self.variant not in ("early", "acking"):
            self.misuse.append(f"{buffer_id} is allocated twice")
        self._allocating.append(buffer_id)
        time.sleep(0.01)
        super().stage(claim, buffer_id, size, shard)
        self._allocating.remove(buffer_id)

    def open_sockets(self, buffer_id):
        def open_late():
            with self._lock, suppress(OSError):
                if buffer_id in self.buffers:
                    Driver.open_sockets(self, buffer_id)

        threading.Timer(0.02, open_late).start()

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
        if buffer_id not in self.buffers:
            raise WeightSyncError("Target node rejected NCCL preparation: b'ERROR\\n'")
        target, data = self._staged(buffer_id).host_bytes, bytes(source.host_bytes[:length])
        if self.variant == "acking":
            super().notify(buffer_id, b"UPDATING\n")
            self.acked += self.acks.acquire(timeout=0.2)

        def land_slowly():
            with self.transferring(buffer_id):
                target[:1024], target[length - 1024 : length] = data[:1024], data[-1024:]
                if self.variant == "fork":
                    self.notify(buffer_id, b"READY\n")
                time.sleep(0.01)
                target[:length] = data
            self.notify(buffer_id, b"READY\n")

        threading.Thread(target=land_slowly).start()
