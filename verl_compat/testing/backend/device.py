"""What verl asks of an accelerator, answered for the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import wraps
from typing import Any
from unittest import mock

import ray
import torch
import torch.distributed

PRETENDED_MEMORY = 16 << 30
_FACTORIES = ("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like")


def _nothing(*_: object, **__: object) -> None:
    return None


def _zero(*_: object, **__: object) -> int:
    return 0


class _DeviceId(str):
    """verl uses a GPU's number both as a device and as the index in f"{name}:{number}"."""

    def __format__(self, _: str) -> str:
        return "0"


def current_device() -> str:
    return _DeviceId("cpu")


# What torch.cuda has and torch.cpu lacks.
MISSING_FUNCTIONS: dict[str, Callable[..., object]] = {
    "current_device": current_device,
    "empty_cache": _nothing,
    "ipc_collect": _nothing,
    "reset_peak_memory_stats": _nothing,
    "memory_allocated": _zero,
    "memory_reserved": _zero,
    "max_memory_allocated": _zero,
    "max_memory_reserved": _zero,
    "mem_get_info": lambda *_: (PRETENDED_MEMORY, PRETENDED_MEMORY),
    "get_device_name": lambda *_: "CPU",
    "get_rng_state": torch.get_rng_state,
    "set_rng_state": torch.set_rng_state,
    # Not torch.manual_seed, which would call back into this function.
    "manual_seed": torch.default_generator.manual_seed,
    "manual_seed_all": torch.default_generator.manual_seed,
}


def over_gloo(init_process_group: Callable[..., None]) -> Callable[..., None]:
    """Wrap torch's function so that any backend means gloo, and the ranks meet without the network."""

    def init(backend: str | None = None, *, timeout: timedelta | None = None, **options: Any) -> None:
        if options.get("init_method") is None and options.get("store") is None:
            options.setdefault("rank", int(os.environ.get("RANK", 0)))
            size = options.setdefault("world_size", int(os.environ.get("WORLD_SIZE", 1)))
            options["store"] = _store(size)
        init_process_group("gloo", timeout=timeout, **options)

    return init


def _store(size: int) -> torch.distributed.Store:
    # torch's default store listens on every interface, and asks DNS for the name of 127.0.0.1.
    if size == 1:
        return torch.distributed.HashStore()
    group = (ray.get_runtime_context().get_job_id(), os.environ["WG_PREFIX"], os.environ["MASTER_PORT"])
    return torch.distributed.FileStore(os.path.join(os.environ["VERL_COMPAT_CLUSTER"], "-".join(group)), size)


def platform(cuda: Any) -> object:
    """verl's CUDA platform with the device swapped, so that Ray's resource is still called GPU."""

    class CpuPlatform(cuda):
        device_name = vendor_name = "cpu"
        device_module = torch.cpu
        set_device = synchronize = set_allocator_settings = empty_cache = _nothing
        profiler_start = profiler_stop = cudart = _nothing
        manual_seed = manual_seed_all = staticmethod(torch.default_generator.manual_seed)
        current_device = staticmethod(current_device)
        device_count = staticmethod(torch.cpu.device_count)
        is_available = staticmethod(torch.cpu.is_available)

        def communication_backend_name(self) -> str:
            return "gloo"

        def is_ipc_supported(self) -> bool:
            return False

        def nvtx_range(self, msg: str) -> nullcontext[None]:
            return nullcontext()

    return CpuPlatform()


@contextmanager
def cuda_on_cpu() -> Iterator[None]:
    """For code that names CUDA, as Megatron does in hundreds of places. Here that name means the CPU."""
    from torch.utils._device import _device_constructors

    # `with torch.device(...)` lists the factories once. It must find torch's own, or it would have no effect on them.
    _device_constructors()
    random_state: dict[str, Any] = {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    shared = {name: getattr(torch.cpu, name) for name in ("synchronize", "Stream", "stream", "current_stream")}
    factories: dict[str, Any] = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    changes = (
        mock.patch.dict(vars(torch.cuda), {**MISSING_FUNCTIONS, **shared, **random_state}),
        mock.patch.multiple(torch.cuda.random, **random_state),
        mock.patch.multiple(torch, **factories),
        mock.patch.multiple(torch.Tensor, cuda=_same, to=_on_cpu(torch.Tensor.to), type=_type_name),
        mock.patch.object(torch.nn.Module, "cuda", _same),
    )
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield


def _on_cpu(function: Callable[..., object]) -> Callable[..., object]:
    def swapped(value: object) -> object:
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    @wraps(function)
    def call(*args: object, pin_memory: bool = False, **options: object) -> object:
        return function(*map(swapped, args), **{name: swapped(value) for name, value in options.items()})

    return call


def _same(self: object, *_: object, **__: object) -> object:
    return self


def _type_name(tensor: torch.Tensor, *args: object, **options: object) -> object:
    """The optimizer sorts parameters by names such as torch.cuda.BFloat16Tensor."""
    result = torch._C.TensorBase.type(tensor, *args, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result
