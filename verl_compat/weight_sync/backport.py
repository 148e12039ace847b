"""Drives a checkpoint engine through the five steps of verl's later CheckpointEngineManager."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.utils.device import get_device_id, get_device_name, get_torch_device

from verl_compat._background import BackgroundLoop
from verl_compat.cluster import shipping
from verl_compat.errors import WeightSyncError
from verl_compat.weight_sync import engines

if TYPE_CHECKING:
    from verl.workers.rollout.base import BaseRollout

    from verl_compat.installed.protocols import Replica
    from verl_compat.weight_sync.object_store import Weight

#: Keyword arguments, each with one value for each rank.
ByRank = dict[str, list[object]]


class CheckpointEngineManager:
    def __init__(self, config: DictConfig, trainer: Any, replicas: Sequence[Replica]) -> None:
        self.trainer, self.replicas = trainer, replicas
        self._rollout_name = config.actor_rollout_ref.rollout.name
        node = config.get("checkpoint_engine") or {}
        backend = node.get("backend") or engines.DEFAULT_BACKEND
        self.backend_cls = engines.find_engine(backend, engines.engine_module(config))
        bucket = "update_weights_bucket_megabytes"
        given = OmegaConf.select(config, f"checkpoint_engine.engine_kwargs.{backend}") or OmegaConf.create()
        options = {
            "bucket_size": (node.get(bucket) or config.actor_rollout_ref.rollout[bucket]) << 20,
            **OmegaConf.to_container(given, resolve=True),  # type: ignore[dict-item]
        }
        trainer.create_checkpoint_engine(self.backend_cls, options)
        self._readers = [worker for replica in replicas for worker in replica.workers]
        ray.get(
            [
                started
                for replica in replicas
                for started in shipping.start_in(
                    replica.workers, _add_receiver, self.backend_cls, options, replica.replica_rank
                )
            ]
        )

    def update_weights(self, global_steps: int | None = None) -> dict[str, float]:
        """Returns the metrics that the engine reports."""
        senders = self.trainer.world_size
        metadata = self._everywhere("prepare")
        self._everywhere("init_process_group", *self.backend_cls.build_topology(senders, len(self._readers), metadata))
        results = _get_or_first_error(
            self.trainer.update_weights(global_steps=global_steps)
            + self._on_readers("receive_weights", {"global_steps": [global_steps] * len(self._readers)})
        )
        self._everywhere("finalize")
        # SGLang's adapter has emptied the cache, and on 0.7.0 this call would take its memory away.
        if self._rollout_name != "sglang":
            self._on_replicas("clear_kv_cache")
        return {key: value for result in results[:senders] for key, value in (result or {}).items()}

    def sleep_replicas(self) -> None:
        self._on_replicas("sleep")

    def wake_up_replicas(self) -> None:
        self._on_replicas("wake_up")

    def _on_replicas(self, method: str) -> None:
        async def on_all() -> None:
            await asyncio.gather(*(getattr(r, method)() for r in self.replicas if hasattr(r, method)))

        asyncio.run(on_all())

    def _everywhere(self, method: str, senders: ByRank | None = None, readers: ByRank | None = None) -> list[Any]:
        size = self.trainer.world_size
        for arguments, count in ((senders, size), (readers, len(self._readers))):
            for key, values in (arguments or {}).items():
                if len(values) != count:
                    raise WeightSyncError(f"build_topology gave {len(values)} of {key!r} for {count} ranks.")
        sending = self.trainer.execute_checkpoint_engine(method=[method] * size, **(senders or {}))
        return _get_or_first_error(sending + self._on_readers(method, readers or {}))

    def _on_readers(self, method: str, arguments: ByRank) -> list[ray.ObjectRef]:
        return [
            shipping.start_in([worker], _call_receiver, method, {k: v[rank] for k, v in arguments.items()})[0]
            for rank, worker in enumerate(self._readers)
        ]


def _get_or_first_error(calls: list[ray.ObjectRef]) -> list[Any]:
    """One side's failure leaves the other waiting, so it must not wait for both."""
    pending = calls
    while pending:
        done, pending = ray.wait(pending)
        ray.get(done)
    return ray.get(calls)


def _add_receiver(adapter: BaseRollout, engine_class: type, options: dict[str, object], replica_rank: int) -> None:
    if hasattr(adapter, "_init_server_adapter"):
        _prepare_sglang(adapter, replica_rank)
    adapter.weight_receiver = Receiver(adapter, engine_class(**options))


def _call_receiver(adapter: BaseRollout, method: str, arguments: dict[str, Any]) -> object:
    receiver = adapter.weight_receiver
    if method == "receive_weights":
        return receiver.receive(**arguments)
    return getattr(receiver.engine, method)(**arguments)


def _prepare_sglang(adapter: BaseRollout, replica_rank: int) -> None:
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

    def __init__(self, adapter: BaseRollout, engine: Any) -> None:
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

    def _plain(self, stream: AsyncIterator[Weight]) -> Iterator[Weight]:
        # A coroutine, because a generator belongs to the loop whose thread first calls anext on it.
        async def next_weight() -> Weight | None:
            return await anext(stream, None)

        while (weight := self._engine_loop.run(next_weight())) is not None:
            yield weight
