"""The checkpoint engine `object_store`: weights go through Ray's object store, so it needs only Ray."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np
import ray
import torch
from ray.actor import ActorHandle

from verl_compat.errors import WeightSyncError
from verl_compat.weight_sync.engines import DEFAULT_BACKEND, register_checkpoint_engine
from verl_compat.weight_sync.relay import Relay

# verl's default of 2 GiB suits a GPU buffer. Here small buckets overlap better, and spare the store.
MAX_BUCKET_BYTES = 128 << 20

Result = TypeVar("Result")
Weight = tuple[str, torch.Tensor]
Packed = tuple[str, torch.dtype, tuple[int, ...], np.ndarray]


@register_checkpoint_engine(DEFAULT_BACKEND)
class ObjectStoreEngine:
    """Trainer rank 0 puts buckets of tensors, and every rollout worker gets them all."""

    def __init__(self, bucket_size: int, is_master: bool = False, timeout: float = 600.0) -> None:
        self.bucket_size = min(bucket_size, MAX_BUCKET_BYTES)
        self.is_master = is_master
        self.timeout = timeout
        self._relay: Any = None
        self._transfer = ""
        self._rank = 0

    def prepare(self) -> ActorHandle | None:
        if self.is_master and self._relay is None:
            self._relay = ray.remote(Relay).options(num_cpus=0, max_concurrency=100_000).remote()
        return self._relay if self.is_master else None

    @classmethod
    def build_topology(
        cls, trainers: int, readers: int, metadata: list[ActorHandle]
    ) -> tuple[dict[str, list[object]], dict[str, list[object]]]:
        relay, transfer = metadata[0], uuid4().hex
        ray.get(relay.open.remote(transfer, readers))

        def ranks(count: int) -> dict[str, list[object]]:
            return {"relay": [relay] * count, "transfer": [transfer] * count, "rank": list(range(count))}

        return ranks(trainers), ranks(readers)

    def init_process_group(self, relay: ActorHandle, transfer: str, rank: int) -> None:
        self._relay, self._transfer, self._rank = relay, transfer, rank

    def finalize(self) -> None:
        """The relay has let go of every bucket that was read."""

    async def send_weights(self, weights: Iterable[Weight], global_steps: int | None = None) -> None:
        if not self.is_master:
            # The generator gathers shards, so every rank has to run it.
            for _ in weights:
                pass
            return
        for bucket in self._buckets(weights):
            # In a list, or Ray would fetch the bucket into the relay.
            await self._in_time(self._relay.put.remote(self._transfer, [ray.put(bucket)]), "the rollout")
        await self._in_time(self._relay.put.remote(self._transfer, []), "the rollout")

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Weight]:
        from verl.utils.device import get_device_name

        while found := await self._in_time(self._relay.get.remote(self._transfer, self._rank), "the trainer"):
            for name, dtype, shape, data in await self._in_time(found[0], "the object store"):
                tensor = torch.empty(shape, dtype=dtype, device=get_device_name())
                with warnings.catch_warnings():
                    # The store's memory is read-only, and is only read.
                    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                    _bytes_of(tensor).copy_(torch.from_numpy(data))
                yield name, tensor

    def _buckets(self, weights: Iterable[Weight]) -> Iterator[list[Packed]]:
        bucket: list[Packed] = []
        size = 0
        for name, tensor in weights:
            # Copied at once: the generator may reuse its buffer.
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
            bucket.append((name, copy.dtype, tuple(copy.shape), _bytes_of(copy).numpy()))
            size += copy.nbytes
            if size >= self.bucket_size:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket

    async def _in_time(self, call: Awaitable[Result], peer: str) -> Result:
        try:
            return await asyncio.wait_for(call, self.timeout)
        except asyncio.TimeoutError:
            raise WeightSyncError(
                f"The weight sync waited {self.timeout:g} s for {peer}. If it is only slow, raise "
                f"checkpoint_engine.engine_kwargs.{DEFAULT_BACKEND}.timeout."
            ) from None
        except ray.exceptions.RayError as error:
            raise WeightSyncError(f"The weight sync failed while waiting for {peer}: {error}") from error


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
