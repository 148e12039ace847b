"""The memory behind the embedded driver's buffers."""

from __future__ import annotations

import mmap
import os
import secrets
import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from verl_compat import ConfigError, WeightSyncError

if TYPE_CHECKING:
    from .cuda_memory import CudaMapping


class Allocation:
    """Owns a descriptor of memory, and closes it when the last user lets go. ``gpu`` is None on the host."""

    def __init__(self, descriptor: int, size: int, gpu: int | None, token: str | None = None) -> None:
        self.descriptor = descriptor
        self.size = size
        self.gpu = gpu
        #: Names the memory to a peer, since each descriptor that it gets has a new number.
        self.token = token or secrets.token_hex(8)
        weakref.finalize(self, os.close, descriptor)

    @cached_property
    def host_bytes(self) -> memoryview:
        return memoryview(mmap.mmap(self.descriptor, self.size))

    @cached_property
    def on_gpu(self) -> CudaMapping:
        from .cuda_memory import CudaMapping

        if self.gpu is None:
            raise WeightSyncError("both drivers must use the same kind of memory")
        return CudaMapping(self.descriptor, self.size, self.gpu)


class Memory(Protocol):
    name: str

    def allocate(self, size: int, shard: int) -> Allocation: ...

    def copy(self, source: Allocation, target: Allocation, offset: int, length: int) -> None: ...


class HostMemory:
    """Anonymous files: they take only the pages that are touched, and a killed driver leaves none behind."""

    name = "host"

    def allocate(self, size: int, shard: int) -> Allocation:
        allocation = Allocation(os.memfd_create("wpi-buffer"), size, None)
        os.ftruncate(allocation.descriptor, size)
        return allocation

    def copy(self, source: Allocation, target: Allocation, offset: int, length: int) -> None:
        target.host_bytes[offset : offset + length] = source.host_bytes[offset : offset + length]


class CudaMemory:
    name = "CUDA"

    def __init__(self) -> None:
        # Workers name a GPU by its place in nvidia-smi's list, so count the same way, and count them all.
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        from . import cuda_memory

        self._cuda = cuda_memory
        self._gpus = cuda_memory.device_count()
        if not self._gpus:
            raise ConfigError("CUDA finds no GPU on this machine. Use --memory host.")

    def allocate(self, size: int, shard: int) -> Allocation:
        gpu = shard % self._gpus
        return Allocation(self._cuda.allocate(gpu, size), size, gpu)

    def copy(self, source: Allocation, target: Allocation, offset: int, length: int) -> None:
        target.on_gpu.copy_from(source.on_gpu, offset, length)


def choose_memory(kind: str) -> Memory:
    """``kind`` is host, cuda or auto."""
    has_gpu = os.path.exists("/dev/nvidiactl")
    return CudaMemory() if kind == "cuda" or (kind == "auto" and has_gpu) else HostMemory()
