"""The reading side of one sync: proves that each batch is whole, hands out its tensors, acknowledges it."""

from __future__ import annotations

import asyncio
import gc
import time
import weakref
from collections.abc import Iterator

import torch

from verl_compat import WeightSyncError

from .channel import Channel, Message, Stream, UnixStream
from .lease import Lease
from .plan import SENDER, Plan
from .settings import Settings
from .tensors import DTYPES, Allocator, Form, Segment, as_bytes

# How often a reader looks at its buffer when no READY comes.
_LOOK_SECONDS = 0.1


async def call_sender(plan: Plan, timeout: float) -> Channel:
    address = plan.invitation.address
    stream: Stream
    try:
        if plan.relay is not None and plan.peers[plan.rank].ray_node != plan.peers[SENDER].ray_node:
            from .relay import RelayedStream

            stream = await RelayedStream.dial(plan.relay, address, timeout)
        else:
            stream = UnixStream.dial(address)
    except OSError as error:
        raise WeightSyncError(
            f"Could not reach {plan.name(SENDER)} for sync {plan.invitation.number}: {error}. "
            "It has died, or has given this sync up."
        ) from None
    return Channel(stream, plan.name(SENDER), plan.invitation.number, timeout)


class Reader:
    def __init__(self, settings: Settings, plan: Plan, lease: Lease, channel: Channel, allocator: Allocator) -> None:
        self._settings = settings
        self._plan = plan
        self._lease = lease
        self._channel = channel
        self._shares_buffer = plan.place == plan.peers[SENDER].place
        self._allocator = allocator
        self._forms: list[Form] = []
        # A tensor that comes in pieces, and the bytes of it that are still to be filled.
        self._partial: tuple[torch.Tensor, torch.Tensor] | None = None
        self._views: list[tuple[str, weakref.ref[torch.Tensor]]] = []

    async def join(self) -> None:
        await self._channel.send("hello", rank=self._plan.rank, secret=self._plan.invitation.secret)
        if self._plan.stages_first:
            await self._lease.stage()
        await self._channel.send("staged")
        order = await self._channel.receive("map", awaited="gather the readers")
        await self._lease.map()
        for segment in self._lease.segments:
            if self._shares_buffer and segment.stamp.item() != order["stamp"]:
                raise WeightSyncError(
                    f"This worker's buffer {segment.buffer_id} is not the memory that {self._channel.peer} wrote. "
                    "The driver has restarted, or two nodes have the same WPI_NODE_IP."
                )
        await self._channel.send("mapped", sharded=self._lease.sharded)

    async def next_batch(self) -> Message | None:
        """A batch that is whole in this reader's buffer, or None once every reader has had them all."""
        batch = await self._channel.receive("batch", "done", awaited="send more weights")
        if batch["kind"] == "done":
            return None
        if not self._shares_buffer:
            await self._wait_for_landing(self._lease.segments[batch["segment"]], batch)
        return batch

    def tensors(self, batch: Message) -> Iterator[tuple[str, torch.Tensor]]:
        segment, allocator = self._lease.segments[batch["segment"]], self._allocator
        device, zero_copy = segment.bytes.device, self._settings.zero_copy
        forms = self._forms
        for dtype_name, shape in batch["forms"]:
            if (dtype := DTYPES.get(dtype_name)) is None:
                raise WeightSyncError(f"A weight is a {dtype_name}, which this worker's torch lacks.")
            forms.append(Form.of(dtype, tuple(shape)))
        pieces = [(name, forms[number], offset, length) for name, number, offset, length in batch["pieces"]]
        # All at once, which takes half the time: each copy of a tensor pushes this code out of the cache.
        whole_ones = [segment.tensor(form, offset) if size == form.nbytes else None for _, form, offset, size in pieces]
        if zero_copy:
            found = zip(pieces, whole_ones, strict=True)
            self._views += [(piece[0], weakref.ref(view)) for piece, view in found if view is not None]
        for (name, form, offset, length), view in zip(pieces, whole_ones, strict=True):
            if view is not None:
                yield name, view if zero_copy else allocator.clone(view, form)
                continue
            if self._partial is None:
                whole = allocator.empty(form, device)
                self._partial = whole, as_bytes(whole)
            whole, unfilled = self._partial
            unfilled[:length].copy_(segment.bytes[offset : offset + length])
            self._partial = (whole, unfilled[length:]) if length < unfilled.nbytes else None
            if self._partial is None:
                yield name, whole
            del whole, unfilled  # or the allocator would find the block in use

    async def acknowledge(self, batch: Message) -> None:
        self._refuse_kept_views()
        # vLLM copies without blocking, so a view's consumer may still be reading on the GPU.
        self._lease.segments[batch["segment"]].finish_copies()
        await self._channel.send("ack")

    def _refuse_kept_views(self) -> None:
        """Catches a consumer that gathers views into buckets, as SGLang's adapter does up to verl 0.7.0."""
        # The newest is still in the consumer's loop variable.
        earlier, self._views = self._views[:-1], self._views[-1:]
        if any(view() is not None for _, view in earlier):
            gc.collect()
            if kept := [name for name, view in earlier if view() is not None]:
                raise WeightSyncError(
                    f"The rollout still holds {kept[0]}, a view of the buffer that is about to be overwritten. "
                    "It does not copy each tensor at once, so set engine_kwargs.wpi.zero_copy=false."
                )

    async def _wait_for_landing(self, segment: Segment, batch: Message) -> None:
        """Neither READY nor the end of Propagate proves that the bytes are here. Their checksum does."""
        notices, timeout = self._lease.notices[batch["segment"]], self._settings.landing_timeout
        deadline = time.monotonic() + timeout
        while True:
            begun = segment.stamp.item() == batch["stamp"]
            if begun and segment.digest(batch["length"]) == batch["digest"]:
                return
            if notices.hung_up:
                raise WeightSyncError(f"The WPI driver closed {notices.path} in the middle of a transfer.")
            if time.monotonic() > deadline:
                fault = "holds other bytes than were sent" if begun else "received nothing"
                raise WeightSyncError(
                    f"After {timeout:g} s the buffer {segment.buffer_id} {fault} from {self._channel.peer}. "
                    "Check the drivers' logs, and that WPI_NODE_IP is each host's own address."
                )
            await self._channel.poll()
            await asyncio.to_thread(notices.wait, _LOOK_SECONDS)
