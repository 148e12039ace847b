"""The checkpoint engine ``wpi``: verl's five steps of a sync, for every release that has them."""

from __future__ import annotations

import secrets
import socket
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from verl_compat import ConfigError, WeightSyncError, __version__

from . import names
from .channel import UnixStream
from .plan import SEGMENTS, SENDER, Invitation, Peer, Place, Plan, make_plans
from .settings import Settings, apply_logging_level, driver_gpu, node_address, require_grpc, running_ray

# Every process of a job loads this module to register the class, so torch and gRPC wait until a sync.
if TYPE_CHECKING:
    import torch

    from .lease import Lease
    from .tensors import Allocator

    Weight = tuple[str, torch.Tensor]


class WPICheckpointEngine:
    """Moves weights from trainer rank 0 to the rollout workers through the buffers of WPI drivers.

    The buffers are staged at the first sync. They last until a sync fails, the engine is dropped, or its process
    ends, because verl skips ``finalize`` after an error and never shuts an engine down.
    """

    wire_format = "named_tensors"

    def __init__(self, bucket_size: int, is_master: bool = False, **engine_kwargs: object) -> None:
        require_grpc()
        apply_logging_level()
        self.bucket_size = bucket_size
        self.is_master = is_master
        self._settings = Settings.from_kwargs(engine_kwargs)
        self._node = node_address()
        unit = names.ALLOCATION_UNIT
        self._segment_bytes = max(unit, bucket_size // SEGMENTS // unit * unit)
        self._lease: Lease | None = None
        self._allocator: Allocator | None = None
        self._syncs, self._has_failed = 0, False
        self._job = secrets.token_hex(4)
        self._cuda_device: int | None = None
        self._listener: socket.socket | None = None
        self._plan: Plan | None = None
        self._joined = False
        longest = names.shard_id(f"{self._buffer_id()}-0", 99)
        problem = names.naming_problem(self._settings.folder, longest)
        if names.SHARD_MARK in self._settings.buffer_id:
            problem = f"drivers cut a name at {names.SHARD_MARK}"
        if problem:
            raise ConfigError(f"The wpi buffer_id {self._settings.buffer_id!r} cannot be used: {problem}.")

    def prepare(self) -> dict[str, Peer]:
        import torch

        self.finalize()
        gpu = 0
        if torch.cuda.is_available():
            self._cuda_device = torch.cuda.current_device()
            # Ray shows each worker its GPU as device 0, and verl sets LOCAL_RANK to match.
            gpu = driver_gpu(torch.cuda._get_nvml_device_index(self._cuda_device))
        ray = running_ray()
        peer = Peer(
            version=__version__,
            place=Place(self._node, gpu),
            ray_node=ray.get_runtime_context().get_node_id() if ray else None,
            segment_bytes=self._segment_bytes,
            zero_copy=self._settings.zero_copy,
            invitation=self._invite() if self.is_master else None,
        )
        return {"peer": peer}

    @classmethod
    def build_topology(
        cls, trainer_world_size: int, rollout_world_size: int, metadata: Sequence[dict[str, Peer]]
    ) -> tuple[dict[str, list[Plan | None]], dict[str, list[Plan]]]:
        peers = [entry["peer"] for entry in metadata]
        trainers, readers = peers[:trainer_world_size], peers[trainer_world_size:]
        masters = [peer for peer in trainers if peer.invitation]
        if len(masters) != 1:
            raise WeightSyncError(f"One trainer rank must be built with is_master=True, and {len(masters)} were.")
        home, relay = masters[0].ray_node, None
        if home is not None and any(reader.ray_node != home for reader in readers):
            from .relay import relay_on

            relay = relay_on(home)
        sending, *reading = make_plans(masters[0], readers, relay)
        return {"plan": [sending if peer.invitation else None for peer in trainers]}, {"plan": reading}

    def init_process_group(self, plan: Plan | None) -> None:
        """A trainer rank that does not send has no plan."""
        self._plan, self._joined = plan, True

    async def send_weights(
        self, weights: Iterable[Weight] | AsyncIterable[Weight], global_steps: int | None = None
    ) -> None:
        plan = self._take_plan("send_weights")
        stream = _each(weights)
        try:
            if plan and plan.readers:
                await self._send(plan, stream)
        except Exception:
            await _drain(stream)
            raise
        await _drain(stream)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncGenerator[Weight, None]:
        """Yields owned tensors, or with ``zero_copy`` views that hold until the next one is asked for."""
        from .reader import Reader, call_sender
        from .tensors import Allocator

        plan = self._take_plan("receive_weights")
        if plan is None or plan.rank == SENDER:
            raise WeightSyncError("receive_weights was called on a trainer's engine.")
        # Taken for this sync alone, since the reader of a failed one may still be running.
        allocator, self._allocator = self._allocator or Allocator(reuse_up_to=plan.segment_bytes), None
        with (
            self._take_lease(plan) as lease,
            await call_sender(plan, self._settings.reader_timeout) as channel,
        ):
            reader = Reader(self._settings, plan, lease, channel, allocator)
            await reader.join()
            while batch := await reader.next_batch():
                for weight in reader.tensors(batch):
                    yield weight
                    del weight  # or the allocator would find its block in use
                await reader.acknowledge(batch)
        self._allocator, self._lease = allocator, lease

    def finalize(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._listener, self._joined = None, False

    def _buffer_id(self) -> str:
        # A driver keeps a buffer's first size whatever is asked later, and jobs may share a node.
        return f"{self._settings.buffer_id}-{self._segment_bytes >> 20}m-{self._job}"

    def _invite(self) -> Invitation:
        if self._has_failed:
            # A slow reader or a late transfer may still be at work in the old buffers.
            self._job, self._has_failed = secrets.token_hex(4), False
        self._syncs += 1
        address = f"verl-compat-wpi-{secrets.token_hex(16)}"
        self._listener = UnixStream.listen(address)
        claim_id = f"{self._settings.claim_id or self._settings.buffer_id}-{self._job}"
        return Invitation(self._syncs, self._buffer_id(), claim_id, address, secrets.token_hex(16))

    def _take_plan(self, method: str) -> Plan | None:
        if not self._joined:
            raise WeightSyncError(f"Each {method} needs its own prepare, build_topology and init_process_group.")
        self._joined = False
        return self._plan

    def _take_lease(self, plan: Plan) -> Lease:
        """A sync puts it back only if it succeeds."""
        from .lease import Lease

        lease, self._lease = self._lease, None
        if lease is None or not lease.serves(plan):
            lease = Lease(self._settings, plan, self._cuda_device)
        return lease.during(plan)

    async def _send(self, plan: Plan, weights: AsyncIterator[Weight]) -> None:
        from .sender import Sender, admit

        listener, self._listener = self._listener, None
        assert listener is not None
        self._has_failed = True  # until the last reader has everything
        with self._take_lease(plan) as lease, ExitStack() as calls:
            with listener:
                channels = await admit(listener, plan, self._settings.timeout, calls)
            await Sender(plan, lease, channels).send(weights)
        self._has_failed, self._lease = False, lease


async def _each(weights: Iterable[Weight] | AsyncIterable[Weight]) -> AsyncIterator[Weight]:
    if isinstance(weights, AsyncIterable):
        async for weight in weights:
            yield weight
    else:
        for weight in weights:
            yield weight


async def _drain(weights: AsyncIterator[Weight]) -> None:
    """verl's generator runs collectives, so a rank that stopped early would hang the others."""
    async for _ in weights:
        pass
