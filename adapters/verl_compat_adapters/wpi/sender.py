"""The sending side of one sync: admits the readers, then packs tensors into batches for them."""

from __future__ import annotations

import asyncio
import hmac
import logging
import secrets
import socket
import time
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch

from verl_compat import WeightSyncError

from .channel import Channel, UnixStream, encode
from .lease import Lease
from .plan import SEGMENTS, Place, Plan
from .tensors import ALIGNMENT, BLOCK, DTYPE_NAMES, Form, as_bytes, copy_bits

logger = logging.getLogger(__name__)

# More acknowledgements than this, unread, could fill a socket and stop its reader.
_BATCHES_IN_FLIGHT = 32


async def admit(listener: socket.socket, plan: Plan, timeout: float, calls: ExitStack) -> list[Channel]:
    """The readers' channels, which ``calls`` closes. A caller without the secret holds nobody up."""
    channels: dict[int, Channel] = {}
    loop, everyone = asyncio.get_running_loop(), asyncio.Event()
    callers: dict[asyncio.Task[None], Channel] = {}

    async def greet(channel: Channel) -> None:
        with suppress(WeightSyncError):
            hello = await channel.receive("hello", awaited="greet")
            secret, rank = ascii(hello.get("secret")), hello.get("rank")
            invited = hmac.compare_digest(secret, ascii(plan.invitation.secret)) and rank in plan.readers
            if invited and hello["rank"] not in channels:
                channel.peer = plan.name(hello["rank"])
                channels[hello["rank"]] = calls.enter_context(channel)
                if len(channels) == len(plan.readers):
                    everyone.set()
                return
        logger.warning("Refused a caller that does not take part in sync %d", plan.invitation.number)
        channel.close()

    def accept() -> None:
        with suppress(BlockingIOError, PermissionError):
            channel = Channel(UnixStream.accept(listener), "a caller", plan.invitation.number, timeout)
            callers[loop.create_task(greet(channel))] = channel

    loop.add_reader(listener, accept)
    try:
        await asyncio.wait_for(everyone.wait(), timeout)
    except asyncio.TimeoutError:
        missing = ", ".join(plan.name(rank) for rank in plan.readers if rank not in channels)
        raise WeightSyncError(f"Waited {timeout:g} s for {missing} to call receive_weights.") from None
    finally:
        loop.remove_reader(listener)
        for task in callers:
            task.cancel()
        await asyncio.gather(*callers, return_exceptions=True)
        for channel in set(callers.values()) - set(channels.values()):
            channel.close()
    return [channels[rank] for rank in plan.readers]


class Pace(NamedTuple):
    """How finely the stream is cut."""

    piece_bytes: int  # a larger tensor is split
    batch_bytes: int  # a batch is announced once it has this many bytes,
    batch_pieces: int  # or this many pieces
    window_bytes: int  # how much of each segment is used, until a piece needs more


def choose_pace(plan: Plan, on_gpu: bool) -> Pace:
    size = plan.segment_bytes
    if plan.targets or on_gpu:
        # Each Propagate builds a communicator, and each GPU batch waits for the device: few and large.
        return Pace(size - ALIGNMENT, size, 50_000, size)
    # Host memory that the readers share: batches that are small enough for both sides to work at once, and
    # large enough that their messages cost little. A short ring is slower, as the cores fight over its cache lines.
    views = any(plan.peers[rank].zero_copy for rank in plan.readers)
    return Pace(size if views else min(size, 16 << 20), 16 << 20, 1024, min(size, 128 << 20))


class Sender:
    """Writes batches through the segments in turn, and never over one that a reader has yet to acknowledge."""

    def __init__(self, plan: Plan, lease: Lease, channels: list[Channel]) -> None:
        self._plan = plan
        self._lease = lease
        self._channels = channels
        self._rounds: list[list[Place]] = []
        self._propagations: dict[int, Future[None]] = {}
        self._propagator = ThreadPoolExecutor(1, "wpi-propagate")
        self._header = ALIGNMENT if plan.targets else 0  # room for a propagated batch's stamp
        self._first_stamp = secrets.randbits(62)
        self._announced = self._acknowledged = 0
        self._segment = self._cursor = self._batch_start = 0
        # Each is a name, the number of a form, an offset and a length. A batch lists the forms that are new in it.
        self._pieces: list[tuple[str, int, int, int]] = []
        self._forms: dict[tuple[torch.dtype, torch.Size], tuple[int, Form]] = {}
        self._new_forms: list[tuple[str, tuple[int, ...]]] = []
        # The (offset, number) of the batches that each segment holds, starting from the cursor.
        self._written: list[deque[tuple[int, int]]] = [deque() for _ in range(SEGMENTS)]
        self._this_pass: list[tuple[int, int]] = []

    async def send(self, weights: AsyncIterator[tuple[str, torch.Tensor]]) -> None:
        began = time.monotonic()
        try:
            await self._map_everywhere()
            self._pace = choose_pace(self._plan, self._lease.segments[0].bytes.is_cuda)
            self._window = self._pace.window_bytes
            total = await self._pack_all(weights)
            await self._announce()
            await self._wait_for_readers(self._announced)
            await self._tell_readers("done")
        finally:
            self._propagator.shutdown(wait=False, cancel_futures=True)
        number, seconds = self._plan.invitation.number, time.monotonic() - began
        logger.info("Sync %d: %d bytes in %d batches, %.3f s", number, total, self._announced, seconds)

    async def _map_everywhere(self) -> None:
        await self._lease.stage()
        for channel in self._channels:
            await channel.receive("staged", awaited="stage its buffer")
        await self._lease.map()
        for segment in self._lease.segments:
            segment.stamp.fill_(self._first_stamp)
            segment.finish_copies()
        await self._tell_readers("map", stamp=self._first_stamp)
        sharded = self._lease.sharded
        for channel in self._channels:
            if (await channel.receive("mapped", awaited="map its buffer"))["sharded"] != sharded:
                raise WeightSyncError(
                    f"The sender and {channel.peer} have different WPI drivers, one with shards and one "
                    "without, which cannot reach each other's buffers. Run the same driver on every node."
                )
        if self._plan.targets:
            self._rounds = await asyncio.to_thread(
                self._lease.router.rounds, self._plan, self._lease.segments[0].buffer_id
            )

    async def _pack_all(self, weights: AsyncIterator[tuple[str, torch.Tensor]]) -> int:
        forms, most_pieces, total = self._forms, self._pace.batch_pieces - 1, 0
        segment, limit = self._lease.segments[0], 0
        async for name, tensor in weights:
            try:
                number, form = forms.get((tensor.dtype, tensor.shape)) or self._learn(tensor.dtype, tensor.shape)
                size, offset = form.nbytes, self._cursor
                total += size
                # Most small tensors only join the open batch. For them, every further call would show.
                if offset + size < limit and len(self._pieces) < most_pieces:
                    segment.write(form, offset, tensor)
                    self._pieces.append((name, number, offset, size))
                    self._cursor = offset + size + -size % ALIGNMENT
                else:
                    await self._pack(name, tensor, number, form)
                    segment, limit = self._lease.segments[self._segment], self._end_of_open_batch()
            except WeightSyncError:
                raise
            except (RuntimeError, TypeError, AttributeError) as error:
                raise WeightSyncError(
                    f"The weight {name!r} cannot be sent: {error}. It must be a dense tensor with all "
                    "its values: not sharded, sparse, quantized or on the meta device."
                ) from error
        return total

    def _learn(self, dtype: torch.dtype, shape: torch.Size) -> tuple[int, Form]:
        self._new_forms.append((DTYPE_NAMES[dtype], tuple(shape)))
        return self._forms.setdefault((dtype, shape), (len(self._forms), Form.of(dtype, tuple(shape))))

    def _end_of_open_batch(self) -> int:
        """How far the open batch may grow with no announcement, and no wait for a reader."""
        if not self._pieces:
            return 0
        written = self._written[self._segment]
        return min(self._batch_start + self._pace.batch_bytes, self._window, *([written[0][0]] if written else []))

    async def _pack(self, name: str, tensor: torch.Tensor, number: int, form: Form) -> None:
        pace = self._pace
        whole = form.nbytes <= pace.piece_bytes
        for piece in (tensor,) if whole else as_bytes(tensor).split(min(pace.piece_bytes, pace.batch_bytes)):
            length = form.nbytes if whole else piece.nbytes
            offset = await self._reserve(length)
            segment = self._lease.segments[self._segment]
            copy_bits(segment.tensor(form, offset) if whole else segment.bytes[offset : offset + length], piece)
            self._pieces.append((name, number, offset, length))
            if self._cursor - self._batch_start >= pace.batch_bytes or len(self._pieces) >= pace.batch_pieces:
                await self._announce()

    async def _reserve(self, size: int) -> int:
        """The offset of ``size`` bytes of the current segment that no reader needs any more."""
        if 2 * size > self._window:
            # With room for two such pieces in each segment, neither side waits for the other's every step.
            self._window = min(self._plan.segment_bytes, 2 * (size + -size % BLOCK))
        if self._cursor + size + (0 if self._pieces else self._header) > self._window:
            await self._announce()
            self._written[self._segment].extendleft(reversed(self._this_pass))
            self._segment, self._cursor, self._this_pass = (self._segment + 1) % SEGMENTS, 0, []
        if not self._pieces:
            self._batch_start, self._cursor = self._cursor, self._cursor + self._header
        offset = self._cursor
        self._cursor += size + -size % ALIGNMENT
        written = self._written[self._segment]
        while written and written[0][0] < self._cursor:
            await self._wait_for_readers(written.popleft()[1])
        return offset

    async def _announce(self) -> None:
        if not self._pieces:
            return
        await self._wait_for_readers(self._announced + 1 - _BATCHES_IN_FLIGHT)
        self._announced += 1
        segment, end = self._lease.segments[self._segment], self._cursor + -self._cursor % BLOCK
        batch: dict[str, object] = {"segment": self._segment, "forms": self._new_forms, "pieces": self._pieces}
        self._this_pass.append((self._batch_start, self._announced))
        self._cursor, self._pieces, self._new_forms = end, [], []
        if self._rounds:
            stamp = self._first_stamp + self._announced
            segment.stamp.fill_(stamp)
            batch.update(stamp=stamp, length=end, digest=segment.digest(end))
            self._cursor = self._window  # a propagated batch must start at offset 0
        segment.finish_copies()
        # First, since this fails if a reader has died, whose buffer may be unstaged by now.
        await self._tell_readers("batch", **batch)
        if self._rounds:
            self._propagations[self._announced] = self._propagator.submit(self._propagate, segment.buffer_id, end)

    def _propagate(self, buffer_id: str, length: int) -> None:
        for targets in self._rounds:
            self._lease.driver.propagate(buffer_id, targets, length)

    async def _wait_for_readers(self, batch: int) -> None:
        while self._acknowledged < batch:
            number = self._acknowledged + 1
            if self._rounds:
                await asyncio.wrap_future(self._propagations.pop(number))
            for channel in self._channels:
                await channel.receive("ack", awaited=f"read batch {number}")
            self._acknowledged = number

    async def _tell_readers(self, kind: str, **content: object) -> None:
        encoded = encode(kind, **content)
        for channel in self._channels:
            await channel.send_encoded(encoded)
