"""One staged buffer, mapped into this process, as a place to put tensors."""

from __future__ import annotations

import hashlib
import logging
import mmap
import os
import stat
from ctypes import memmove

import torch

from verl_compat.errors import WeightSyncError

from .tensors import Form, copy_bits

logger = logging.getLogger(__name__)

ALIGNMENT = 256
# Batches start and end on these boundaries. That also keeps lengths even: drivers drop an odd last byte.
BLOCK = 4096
# A subclass, such as a sharded tensor, may keep its values elsewhere.
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


class Segment:
    def __init__(self, buffer_id: str, memory: torch.Tensor) -> None:
        self.buffer_id = buffer_id
        self.bytes = memory
        self._host_address = memory.data_ptr() if memory.is_cpu else 0
        self._typed = {torch.uint8: memory}
        # The first eight bytes. The sender's number there shows which sync, or which batch, the memory holds.
        self.stamp = self.tensor(Form.of(torch.int64, ()), 0)

    def tensor(self, form: Form, offset: int) -> torch.Tensor:
        # as_strided is one call where slicing and two views are three, which small tensors notice. Its result
        # has a _base, by which verl's SGLang adapter knows that it must clone.
        dtype, shape, strides, itemsize, _, _ = form
        if (typed := self._typed.get(dtype)) is None:
            typed = self._typed[dtype] = self.bytes.view(dtype)
        return typed.as_strided(shape, strides, offset // itemsize)

    def write(self, form: Form, offset: int, source: torch.Tensor) -> None:
        """For small tensors, where making a view to copy into would cost half as much as the copy."""
        is_plain = type(source) in _PLAIN_TYPES and form.is_real and source.is_cpu and source.is_contiguous()
        if self._host_address and is_plain and not source.is_neg() and (address := source.data_ptr()):
            memmove(self._host_address + offset, address, form.nbytes)
        else:
            copy_bits(self.tensor(form, offset), source)

    def digest(self, length: int) -> str:
        """A checksum of the first ``length`` bytes, summed by rows and by columns on the device."""
        words = self.tensor(Form.of(torch.int64, (length // BLOCK, BLOCK // 8)), 0)
        sums = bytearray(8 * sum(words.shape))
        torch.frombuffer(sums, dtype=torch.int64).copy_(torch.cat([words.sum(0), words.sum(1)]))
        return hashlib.sha256(sums).hexdigest()

    def finish_copies(self) -> None:
        if self.bytes.is_cuda:
            torch.cuda.synchronize(self.bytes.device)


def map_segment(buffer_id: str, descriptor: int, size: int, cuda_device: int | None) -> Segment:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return Segment(buffer_id, _map_cuda(buffer_id, descriptor, size, cuda_device))
    if status.st_size < size:
        raise WeightSyncError(f"The driver's buffer {buffer_id} has {status.st_size} bytes, not {size}.")
    logger.debug("Mapped %s: %d bytes of host memory", buffer_id, size)
    return Segment(buffer_id, torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8))


def _map_cuda(buffer_id: str, descriptor: int, size: int, device: int | None) -> torch.Tensor:
    if device is None:
        raise WeightSyncError(f"The driver's buffer {buffer_id} is GPU memory, and this worker sees no GPU.")
    from .cuda_memory import CudaMapping

    try:
        mapping = CudaMapping(descriptor, size, device)
    except WeightSyncError as error:
        raise WeightSyncError(
            f"Could not map {size} bytes of the driver's buffer {buffer_id}: {error}. "
            "If this container has only some of the host's GPUs, list them in WPI_GPU_INDICES."
        ) from None
    memory = torch.as_tensor(mapping, device=torch.device("cuda", device))
    if memory.data_ptr() != mapping.address:  # torch has copied it from another device
        raise WeightSyncError(f"The driver's buffer {buffer_id} is not on this worker's GPU. Check WPI_GPU_INDICES.")
    logger.debug("Mapped %s: %d bytes at %#x on CUDA device %d", buffer_id, size, mapping.address, device)
    return memory
