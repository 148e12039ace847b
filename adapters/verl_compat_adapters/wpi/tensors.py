"""Tensors, bit for bit: into a driver's buffer, and out of it into memory that the consumer owns."""

from __future__ import annotations

import hashlib
import logging
import math
import mmap
import os
import stat
import weakref
from contextlib import suppress
from ctypes import memmove
from typing import NamedTuple

import torch

from verl_compat import WeightSyncError

logger = logging.getLogger(__name__)

ALIGNMENT = 256
# Batches start and end on these boundaries. That also keeps lengths even: drivers drop an odd last byte.
BLOCK = 4096
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# A subclass, such as a sharded tensor, may keep its values elsewhere.
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_REAL = {torch.bfloat16, torch.float16, torch.float32, torch.float64}
_COMMON = {*_REAL, torch.complex128}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE_PAGE = 2 << 20
_BLOCKS = 3
_SMALL = 1 << 20  # malloc keeps the memory of tensors below this size for the next one


class Form(NamedTuple):
    """A dtype and a shape, and what follows from them. A model has few, so each is worked out once."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    nbytes: int
    # One of the usual floating-point types: torch copies it bit for bit, and it has no conjugate.
    is_real: bool

    @classmethod
    def of(cls, dtype: torch.dtype, shape: tuple[int, ...]) -> Form:
        strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(dtype, shape, strides, dtype.itemsize, math.prod(shape) * dtype.itemsize, dtype in _REAL)


def copy_bits(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Raises for a source that is not a dense tensor with all its values."""
    if source.requires_grad:
        source = source.detach()
    if source.dtype in _COMMON:
        return target.copy_(source)
    # torch has no copy for some packed and sub-byte types.
    integer = _SAME_WIDTH[source.dtype.itemsize]
    target.view(integer).copy_(_plain(source).view(integer))
    return target


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor, or of a copy of any other."""
    tensor = _plain(tensor)
    if not tensor.is_contiguous():
        tensor = copy_bits(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), tensor)
    return tensor.view(-1).view(torch.uint8)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a form whose bytes are its values."""
    if tensor.is_quantized:
        raise TypeError("a quantized tensor's bytes do not hold its scale")
    return tensor.detach().resolve_conj().resolve_neg()


class Segment:
    """One staged buffer, mapped into this process, as a place to put tensors."""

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


class _Loan(NamedTuple):
    block: mmap.mmap
    used: int
    borrower: weakref.ref[memoryview]


class Allocator:
    """Makes the tensors that a consumer owns.

    On the host, first touching new pages costs several times more than the copy into them. So the last three
    large blocks are used again, each once no tensor refers to it. Two take turns, since a loop over the weights
    still holds one tensor while it asks for the next. The third is for a model's few outsized tensors, which
    would otherwise grow both of those. On a GPU, torch's own cache does this.
    """

    def __init__(self, reuse_up_to: int) -> None:
        self._reuse_up_to = reuse_up_to
        self._loans: list[_Loan] = []

    def clone(self, view: torch.Tensor, form: Form) -> torch.Tensor:
        if form.nbytes < _SMALL and form.is_real:
            return view.clone()
        return copy_bits(self.empty(form, view.device), view)

    def empty(self, form: Form, device: torch.device) -> torch.Tensor:
        dtype, shape, size = form.dtype, form.shape, form.nbytes
        if size < _SMALL or device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        rounded = size + -size % _HUGE_PAGE
        if size > self._reuse_up_to:
            self._forget(len(self._loans))
        block = self._free_block(rounded) or _new_block(rounded)
        view = memoryview(block)[:size]
        if size <= self._reuse_up_to:
            self._loans.append(_Loan(block, size, weakref.ref(view)))
            self._forget(len(self._loans) - _BLOCKS)
        storage = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)

    def _forget(self, count: int) -> None:
        """Leaves the oldest blocks to their tensors, less the pages that only an earlier tensor used."""
        for _ in range(count):
            block, used, _borrower = self._loans.pop(0)
            if (tail := used + -used % mmap.PAGESIZE) < len(block):
                block.madvise(mmap.MADV_DONTNEED, tail)

    def _free_block(self, size: int) -> mmap.mmap | None:
        """The smallest that fits. If there is none, makes room for a new one."""
        largest = max(self._loans, key=_length, default=None)
        free = sorted((loan for loan in self._loans if loan.borrower() is None), key=_length)
        fitting = [loan for loan in free if size <= _length(loan) and (loan is not largest or 2 * size > _length(loan))]
        if fitting or (free and len(self._loans) == _BLOCKS):
            self._loans = [loan for loan in self._loans if loan is not (fitting or free)[0]]
        return fitting[0].block if fitting else None


def _length(loan: _Loan) -> int:
    return len(loan.block)


def _new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may be built without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
