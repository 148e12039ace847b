"""What verl asks of an accelerator, answered for the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed

PRETENDED_MEMORY = 16 << 30


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _zero(*_: Any, **__: Any) -> int:
    return 0


class _DeviceId(str):
    """verl uses a GPU's number both as a device and as the index in f"{name}:{number}"."""

    def __format__(self, _: str) -> str:
        return "0"


def current_device() -> str:
    return _DeviceId("cpu")


# What torch.cuda has and torch.cpu lacks.
MISSING_FUNCTIONS: dict[str, Callable[..., Any]] = {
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


def _store(size: int) -> Any:
    # torch's default store listens on every interface, and asks DNS for the name of 127.0.0.1.
    if size == 1:
        return torch.distributed.HashStore()
    group = (ray.get_runtime_context().get_job_id(), os.environ["WG_PREFIX"], os.environ["MASTER_PORT"])
    return torch.distributed.FileStore(os.path.join(os.environ["VERL_COMPAT_CLUSTER"], "-".join(group)), size)


def platform() -> Any:
    """verl's CUDA platform with the device swapped, so that Ray's resource is still called GPU."""
    from verl.plugin.platform.platform_cuda import PlatformCUDA

    class CpuPlatform(PlatformCUDA):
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
