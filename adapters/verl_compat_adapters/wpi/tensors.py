"""Reading any dense tensor bit for bit, and memory for the copies that a reader hands out."""

from __future__ import annotations

import mmap
import weakref
from contextlib import suppress
from typing import NamedTuple

import torch

from verl_compat.errors import WeightSyncError

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}

_COMMON = {torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex128}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE_PAGE = 2 << 20


def plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values, with no gradient and no pending sign or conjugation."""
    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise WeightSyncError(f"Weights must be (str, tensor) pairs, and {name!r} is a {type(tensor).__name__}.")
    sharded = type(tensor) is not torch.Tensor and hasattr(tensor, "full_tensor")
    if sharded or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise WeightSyncError(
            f"The weight {name} is sharded, sparse, nested, quantized or on the meta device. "
            "Send a dense tensor that holds all its values."
        )
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def copy_bits(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.dtype in _COMMON:
        return target.copy_(source)
    # torch has no copy for some packed and sub-byte types.
    carrier = _SAME_WIDTH[source.dtype.itemsize]
    target.view(carrier).copy_(source.view(carrier))
    return target


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor, or of a copy of any other."""
    if not tensor.is_contiguous():
        tensor = copy_bits(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), tensor)
    return tensor.view(-1).view(torch.uint8)


class _Loan(NamedTuple):
    block: mmap.mmap
    used: int
    borrower: weakref.ref[memoryview]


class Allocator:
    """Makes the tensors that a consumer owns.

    On the host, first touching new pages costs several times more than the copy into them. So the last two
    large blocks are used again, each once no tensor refers to it: a loop over the weights still holds one
    while it asks for the next. On a GPU, torch's own cache does this.
    """

    def __init__(self, reuse_up_to: int) -> None:
        self._reuse_up_to = reuse_up_to
        self._loans: list[_Loan] = []

    def empty(self, dtype: torch.dtype, shape: tuple[int, ...], size: int, device: torch.device) -> torch.Tensor:
        if size < _HUGE_PAGE // 2 or device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        rounded = size + -size % _HUGE_PAGE
        if size > self._reuse_up_to:
            self._forget(len(self._loans))
        block = self._free_block(rounded) or _new_block(rounded)
        view = memoryview(block)[:size]
        if size <= self._reuse_up_to:
            self._loans.append(_Loan(block, size, weakref.ref(view)))
            self._forget(len(self._loans) - 2)
        storage = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)

    def close(self) -> None:
        self._forget(len(self._loans))

    def _forget(self, count: int) -> None:
        """Leaves the oldest blocks to their tensors, less the pages that only an earlier tensor used."""
        for _ in range(count):
            block, used, _borrower = self._loans.pop(0)
            if (tail := used + -used % mmap.PAGESIZE) < len(block):
                block.madvise(mmap.MADV_DONTNEED, tail)

    def _free_block(self, size: int) -> mmap.mmap | None:
        for index, (block, _, borrower) in enumerate(self._loans):
            if borrower() is None:
                del self._loans[index]
                return block if len(block) >= size else None
        return None


def _new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may be built without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
