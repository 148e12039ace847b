"""The receiving end, planted in a standalone replica's worker. Here that is the rollout adapter itself."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from verl.utils.device import get_device_id, get_device_name, get_torch_device

from verl_compat._background import BackgroundLoop
from verl_compat.errors import WeightSyncError


def plant(adapter: Any, engine_class: type, options: dict[str, Any], replica_rank: int) -> None:
    if hasattr(adapter, "_init_server_adapter"):
        _prepare_sglang(adapter, replica_rank)
    adapter.weight_receiver = Receiver(adapter, engine_class(**options))


def call(adapter: Any, method: str, **arguments: Any) -> Any:
    receiver = adapter.weight_receiver
    if method == "receive_weights":
        return receiver.receive(**arguments)
    return getattr(receiver.engine, method)(**arguments)


def _prepare_sglang(adapter: Any, replica_rank: int) -> None:
    """SGLang's adapter takes its replica and its mesh from a hybrid worker, which it does not have here."""
    import torch.distributed
    from torch.distributed.device_mesh import init_device_mesh

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    size = torch.distributed.get_world_size()
    adapter.device_mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("infer_tp",))
    adapter.replica_rank = replica_rank


class Receiver:
    """The engine's generator is async, and these releases' adapters read a plain one inside a coroutine."""

    def __init__(self, adapter: Any, engine: Any) -> None:
        self.adapter, self.engine = adapter, engine
        self._engine_loop = BackgroundLoop()

    def receive(self, global_steps: int | None) -> None:
        device = get_device_id()
        stream = self.engine.receive_weights(global_steps=global_steps)
        weights = self._plain(stream)

        async def on_device() -> None:
            # The current device is kept per thread.
            if get_device_name() != "cpu":
                get_torch_device().set_device(device)

        async def load() -> None:
            await on_device()
            await self.adapter.update_weights(weights)

        try:
            self._engine_loop.run(on_device())
            # The actor's own loop is busy with this very call.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, load()).result()
            if (unread := next(weights, None)) is not None:
                raise WeightSyncError(f"The rollout stopped reading weights before {unread[0]}.")
        finally:
            self._engine_loop.run(stream.aclose())

    def _plain(self, stream: AsyncIterator[Any]) -> Iterator[Any]:
        # A coroutine, because a generator belongs to the loop whose thread first calls anext on it.
        async def next_weight() -> Any:
            return await anext(stream, None)

        while (weight := self._engine_loop.run(next_weight())) is not None:
            yield weight
