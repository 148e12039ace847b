"""What vLLM asks about the device, answered as for a GPU that has no compiled kernels."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.triton_utils import tl

from verl_compat.testing.backend.device import PRETENDED_MEMORY

if TYPE_CHECKING:
    from vllm.config import VllmConfig


BLOCK_SIZE = 16

# Modules that vLLM always imports read these names, which its placeholder for a missing Triton lacks.
for _name in ("exp", "exp2", "log", "log2", "gather", "int32"):
    vars(tl).setdefault(_name, None)


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has only CUDA's."""

    @classmethod
    def get_attn_backend_cls(cls, *_: object, **__: object) -> str:
        return f"{__package__}.attention.Backend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.lora.Kernels"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return PRETENDED_MEMORY

    @classmethod
    def get_device_uuid(cls, device_id: int = 0) -> str:
        """verl names a socket after it, on which the trainer's rank and vLLM's meet."""
        return f"cpu-{os.environ['RAY_RAYLET_PID']}-{os.environ['CUDA_VISIBLE_DEVICES']}"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Not the base class's, which replaces verl's executor and turns features off."""
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True
        vllm_config.cache_config.block_size = BLOCK_SIZE
        if not (asked := vllm_config.parallel_config.worker_cls).startswith(f"{__package__}."):
            # A project's own worker keeps its methods: see `worker.__getattr__`.
            name = "Worker" if asked == "auto" or asked.startswith("vllm.") else asked.replace(".", "/")
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.{name}"
        # It overlaps the scheduler with a CUDA stream.
        vllm_config.scheduler_config.async_scheduling = False
        compilation = vllm_config.compilation_config
        setattr(compilation, "mode" if hasattr(compilation, "mode") else "level", 0)
        compilation.custom_ops = ["none"]
        compilation.cudagraph_capture_sizes = []
