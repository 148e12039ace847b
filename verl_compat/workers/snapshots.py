"""The fully async trainer's snapshots of an FSDP actor. This runs in the worker.

verl's own share their memory with weights that are offloaded, so restoring one rolls the actor back.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def install(worker: Any) -> None:
    # verl's `clear_cpu_model` deletes from here.
    saved = worker.cpu_saved_models = {}

    def save(key: int) -> None:
        saved[key] = [shard.to("cpu", copy=True) for shard in _shards(worker.actor.engine.module)]

    def restore(key: int) -> None:
        if key in saved:
            for shard, copy in zip(_shards(worker.actor.engine.module), saved[key], strict=True):
                shard.copy_(copy)

    worker.save_model_to_cpu, worker.restore_model_from_cpu = save, restore


def _shards(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # A forward pass can leave the gathered copy in the shard's place.
            module.reshard()
    for parameter in model.parameters():
        data = parameter.detach()
        yield data.to_local() if isinstance(data, DTensor) else data
