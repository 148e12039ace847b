"""GPU memory that is passed between processes as a file descriptor, through CUDA's virtual memory calls."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from verl_compat import WeightSyncError

try:
    from cuda.bindings import driver as cuda
except ImportError as error:
    raise WeightSyncError(
        "WPI buffers in GPU memory need NVIDIA's cuda-bindings. Install verl-compat's `wpi` extra."
    ) from error

logger = logging.getLogger(__name__)

_DESCRIPTOR = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


def device_count() -> int:
    try:
        _call(cuda.cuInit, 0)
    except RuntimeError:  # also what cuda-bindings raises where there is no libcuda
        return 0
    return _call(cuda.cuDeviceGetCount)


def allocate(device: int, size: int) -> int:
    """A descriptor of new memory on ``device``. The memory lives as long as a descriptor or a mapping does."""
    with _current(device):
        handle = _call(cuda.cuMemCreate, _rounded(device, size), _properties(device), 0)
        try:
            return int(_call(cuda.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0))
        finally:
            _call(cuda.cuMemRelease, handle)


class CudaMapping:
    """A descriptor's memory, mapped until the last reference to this object goes.

    A tensor made by ``torch.as_tensor`` holds such a reference, so no view outlives its memory.
    """

    def __init__(self, descriptor: int, size: int, device: int) -> None:
        self.device = device
        with _current(device), ExitStack() as undo:
            handle = _call(cuda.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR)
            undo.callback(_call, cuda.cuMemRelease, handle)
            mapped = _rounded(device, size)
            address = _call(cuda.cuMemAddressReserve, mapped, _granularity(device), 0, 0)
            undo.callback(_call, cuda.cuMemAddressFree, address, mapped)
            _call(cuda.cuMemMap, address, mapped, 0, handle, 0)
            undo.callback(_call, cuda.cuMemUnmap, address, mapped)
            access = cuda.CUmemAccessDesc()
            access.location.type, access.location.id = _ON_DEVICE, device
            access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            _call(cuda.cuMemSetAccess, address, mapped, [access], 1)
            self.address = int(address)
            # At exit CUDA may be gone already, and the system frees the mapping anyway.
            weakref.finalize(self, _unmap, device, self.address, undo.pop_all()).atexit = False
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }

    def copy_from(self, source: CudaMapping, offset: int, length: int) -> None:
        with _current(self.device):
            target = self.address + offset, _context(self.device)
            _call(cuda.cuMemcpyPeer, *target, source.address + offset, _context(source.device), length)
            _call(cuda.cuCtxSynchronize)


def _unmap(device: int, address: int, undo: ExitStack) -> None:
    with _current(device), undo:
        _call(cuda.cuCtxSynchronize)
    logger.debug("Unmapped %#x on CUDA device %d", address, device)


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise WeightSyncError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@cache
def _context(device: int) -> cuda.CUcontext:
    """The device's primary context, which is the one that torch uses."""
    _call(cuda.cuInit, 0)
    return _call(cuda.cuDevicePrimaryCtxRetain, _call(cuda.cuDeviceGet, device))


@contextmanager
def _current(device: int) -> Iterator[None]:
    _call(cuda.cuCtxPushCurrent, _context(device))
    try:
        yield
    finally:
        _call(cuda.cuCtxPopCurrent)


def _properties(device: int) -> cuda.CUmemAllocationProp:
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _DESCRIPTOR
    properties.location.type, properties.location.id = _ON_DEVICE, device
    return properties


def _granularity(device: int) -> int:
    minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return _call(cuda.cuMemGetAllocationGranularity, _properties(device), minimum)


def _rounded(device: int, size: int) -> int:
    return size + -size % _granularity(device)
