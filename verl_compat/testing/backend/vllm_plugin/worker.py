"""vLLM's CPU worker, with a GPU's sleep."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from pkgutil import resolve_name
from typing import Any
from unittest import mock

import torch
from torch.nn.functional import silu
from vllm.model_executor.layers.fused_moe import cpu_fused_moe
from vllm.v1.worker.cpu_worker import CPUWorker

from verl_compat.testing.backend.memory import KV_CACHE, WEIGHTS, DeviceMemory

CACHED_TOKENS = 16_384


class Worker(CPUWorker):
    has_memory_pool = False

    def __init__(self, *args: object, **options: Any) -> None:
        _install_kernels()
        # The base class would refuse to start unless most of the machine's memory is free.
        with mock.patch.object(options["vllm_config"].cache_config, "gpu_memory_utilization", 0):
            super().__init__(*args, **options)
        self.memory = DeviceMemory()

    def init_device(self) -> None:
        # From verl 0.7.1 the server's processes see all the replica's GPUs, and are told their place.
        if len(gpus := os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) > 1:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus[self.local_rank]
        # torch's store for tcp:// listens on every interface.
        port = self.distributed_init_method.rpartition(":")[2]
        if self.distributed_init_method.startswith("tcp://"):
            name = f"vllm-{self.vllm_config.instance_id}-{port}"
            self.distributed_init_method: str = f"file://{os.environ['VERL_COMPAT_CLUSTER']}/{name}"
        self.device = torch.device("cpu")
        with mock.patch.dict(os.environ, VLLM_CPU_OMP_THREADS_BIND="|".join(["all"] * (self.rank + 1))):
            super().init_device()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def load_model(self, *args: object, **options: object) -> None:
        if self.model_config.enable_sleep_mode:
            if Worker.has_memory_pool:
                raise RuntimeError("A process has one memory pool, so only one vLLM in it can have sleep mode.")
            Worker.has_memory_pool = True
        super().load_model(*args, **options)
        model = self.model_runner.model
        model.load_weights = self._awake_only(model.load_weights, "load weights", WEIGHTS)
        self.model_runner.add_lora = self._awake_only(self.model_runner.add_lora, "load an adapter", WEIGHTS)
        model.register_forward_pre_hook(lambda *_: self.memory.require("generate"))

    def determine_available_memory(self) -> int:
        tokens = max(CACHED_TOKENS, 2 * self.model_config.max_model_len)
        return sum(spec.page_size_bytes * tokens // spec.block_size for spec in self.get_kv_cache_spec().values())

    def initialize_from_config(self, kv_cache_config: object) -> None:
        # Older vLLMs would enter CUDA's memory pool.
        with mock.patch.object(self.vllm_config.model_config, "enable_sleep_mode", False):
            super().initialize_from_config(kv_cache_config)

    def sleep(self, level: int = 1) -> None:
        self.memory.release(WEIGHTS, self.model_runner.model.parameters(), keep_on_host=level == 1)
        self.memory.release(KV_CACHE, self.model_runner.kv_caches)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self.memory.resume(tags)

    def _awake_only(self, function: Callable[..., object], action: str, tag: str) -> Callable[..., object]:
        @wraps(function)
        def checked(*args: object, **options: object) -> object:
            self.memory.require(action, [tag])
            return function(*args, **options)

        return checked


def _install_kernels() -> None:
    """The few compiled operators that vLLM calls even when its custom operators are off."""
    vars(torch.ops._C).update(
        init_cpu_memory_env=lambda nodes: None,
        compute_slot_mapping_kernel_impl=_slot_mapping,
        silu_and_mul=_silu_and_mul,
    )
    # vLLM 0.11 would run experts on Intel's extension, although it has them in plain torch too.
    if hasattr(cpu_fused_moe, "IPEXFusedMOE") and hasattr(cpu_fused_moe, "CPUFusedMOE"):
        cpu_fused_moe.IPEXFusedMOE = cpu_fused_moe.CPUFusedMOE
    # vLLM 0.24 builds this activation during the forward pass, where its own check forbids that.
    if hasattr(cpu_fused_moe, "MoEActivation"):
        cpu_fused_moe._CPU_MOE_ACT_FN[cpu_fused_moe.MoEActivation.SILU] = cpu_fused_moe.SiluAndMul.forward_native


def _slot_mapping(
    starts: torch.Tensor, positions: torch.Tensor, blocks: torch.Tensor, slots: torch.Tensor, block_size: int
) -> None:
    requests = torch.repeat_interleave(starts.diff().long())
    places = positions[: len(requests)]
    slots[: len(requests)] = blocks[requests, places // block_size] * block_size + places % block_size


def _silu_and_mul(output: torch.Tensor, both: torch.Tensor) -> None:
    gate, value = both.chunk(2, dim=-1)
    output.copy_(silu(gate) * value)


def __getattr__(name: str) -> type:
    """`package/module/Class` is that subclass of vLLM's GPU worker, with ours between the two."""
    if "/" not in name:
        raise AttributeError(name)
    own = resolve_name(name.replace("/", "."))
    return type(own.__name__, (own, Worker), {})
