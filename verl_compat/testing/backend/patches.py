"""Everything that the CPU backend changes in verl and torch, with the reason for each."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest import mock

from verl_compat.installed import lookup
from verl_compat.installed.choices import reward_model_section
from verl_compat.installed.protocols import Batch
from verl_compat.installed.source import KEPT
from verl_compat.testing import engines

ROLLOUT_NAME = "cpu"
Change = AbstractContextManager[object]


@dataclass(frozen=True)
class Patch:
    # Its docstring is the reason.
    make: Callable[[], Change]
    # The patch applies to the releases that have this module or name.
    where: str = "verl.protocol"
    # Needed only by the ranks of a worker group. Other processes are spared the imports.
    training: bool = False


def _torch_cpu() -> Change:
    """verl calls torch.cuda's memory and random-state functions on torch.cpu."""
    from verl_compat.testing.backend.device import MISSING_FUNCTIONS

    return mock.patch.dict(vars(importlib.import_module("torch.cpu")), MISSING_FUNCTIONS)


def _device() -> Change:
    """A real GPU must stay unused, and 0.6.0 raises when asked for a backend on the CPU."""
    answers: dict[str, Any] = {"is_cuda_available": False, "get_nccl_backend": lambda: "gloo"}
    if lookup.exists("verl.utils.device:get_resource_name"):
        answers["get_resource_name"] = lambda: "GPU"
    return mock.patch.multiple("verl.utils.device", **answers)


def _platform(load: Callable[[str], Any] = lookup.load) -> Change:
    """Without an accelerator verl falls back to CUDA."""
    from verl_compat.testing.backend.device import platform

    cpu = platform(load("verl.plugin.platform.platform_cuda:PlatformCUDA"))
    return mock.patch.object(load("verl.plugin.platform.platform_manager"), "_current_platform", cpu)


def _serving_platform() -> Change:
    """So does the installed verl that serves a kept one."""
    from verl_compat.kept_verl import installed_verl

    return _platform(installed_verl.load) if KEPT in os.environ else nullcontext()


def _offline_datasets() -> Change:
    """Loading a local parquet file reports a download to Hugging Face."""
    return mock.patch("datasets.config.HF_HUB_OFFLINE", True)


def _replica() -> Change:
    """Makes rollout.name=cpu start our server."""
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    def load() -> type:
        return importlib.import_module("verl_compat.testing.backend.replica").CpuReplica

    return mock.patch.dict(RolloutReplicaRegistry._registry, {ROLLOUT_NAME: load})


def _adapter() -> Change:
    """The table of weight adapters has no public way in."""
    entry = {(ROLLOUT_NAME, "async"): "verl_compat.testing.backend.replica.CpuAdapter"}
    return mock.patch.dict("verl.workers.rollout.base._ROLLOUT_REGISTRY", entry)


def _reward_model() -> Change:
    """Reward workers refuse any server but vLLM and SGLang."""
    from verl.experimental.reward_loop.reward_loop import RewardLoopWorker

    ask_real_engine = RewardLoopWorker.compute_score_disrm

    async def score(worker: RewardLoopWorker, data: Batch) -> dict[str, float]:
        if reward_model_section(worker.config)[1].rollout.name != ROLLOUT_NAME:
            return await ask_real_engine(worker, data)
        answer = await worker._post_request({"input": await worker._preprocess_reward_inputs(data)}, "classify")
        return {"reward_score": answer["data"][-1]["probs"][-1]}

    return mock.patch.object(RewardLoopWorker, "compute_score_disrm", score)


def _gloo() -> Change:
    """verl asks for 'cpu:gloo,cpu:nccl', and torch refuses a device named twice."""
    import torch.distributed

    from verl_compat.testing.backend.device import over_gloo

    return mock.patch("torch.distributed.init_process_group", over_gloo(torch.distributed.init_process_group))


def _scalar_gather() -> Change:
    """The sync rollout of 0.6 gathers a tensor with no dimension into tensors with one. Only NCCL takes that."""
    import torch.distributed

    gather = torch.distributed.all_gather

    def as_nccl(outputs: list[torch.Tensor], tensor: torch.Tensor, *args: object, **options: object) -> object:
        return gather(outputs, tensor if tensor.dim() else tensor.view_as(outputs[0]), *args, **options)

    return mock.patch("torch.distributed.all_gather", as_nccl)


def _padding() -> Change:
    """Removing padding imports flash-attn; verl has plain versions for NPUs."""
    name = next(filter(lookup.exists, ("verl.utils.npu_flash_attn_utils", "verl.utils.npu_utils")))
    plain = importlib.import_module(name)
    functions = (plain.index_first_axis, plain.pad_input, plain.rearrange, plain.unpad_input)
    return mock.patch("verl.utils.attention_utils._get_attention_functions", lambda: functions)


def _unpinned_offload() -> Change:
    """The reference policy asks for pinned memory, which needs CUDA."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    def unpinned(self: CPUOffloadPolicy, pin_memory: bool = False) -> None:
        self.pin_memory = False

    return mock.patch.object(CPUOffloadPolicy, "__init__", unpinned)


def _pinned_copy() -> Change:
    """Offloading copies into pinned memory, which needs CUDA."""
    return mock.patch("torch.Tensor.pin_memory", lambda tensor, device=None: tensor.clone())


def _fsdp1() -> Change:
    """FSDP1 refuses to broadcast weights that are not on a GPU."""
    return mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states", lambda _: None)


def _fsdp1_full_weights() -> Change:
    """FSDP1 moves gathered weights to the CPU and frees their old memory, which on the CPU is the same memory."""
    return mock.patch("torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu", lambda _: ExitStack())


@contextmanager
def _megatron() -> Iterator[None]:
    """Megatron names CUDA, and its layers are Transformer Engine's."""
    if not engines.is_installed("megatron"):
        yield
        return
    from megatron.core import parallel_state

    initialize = parallel_state.initialize_model_parallel

    def initialize_on_cpu(*args: object, **options: object) -> None:
        from verl_compat.testing.backend import megatron_plugin

        # Only now, so that CUDA is pretended only in a process that has become a Megatron rank.
        stack.enter_context(megatron_plugin.applied())
        initialize(*args, **options)

    def no_fp8(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError("cpu_cluster cannot read FP8 weights.")

    with ExitStack() as stack:
        # mbridge always imports this module, which is written in Triton.
        kernel = mock.Mock(spec=["weight_dequant"], weight_dequant=no_fp8)
        sys.modules.setdefault("mbridge.models.ext.deepseek_v3.kernel", kernel)
        stack.enter_context(mock.patch.object(parallel_state, "initialize_model_parallel", initialize_on_cpu))
        yield


def _flash_attention() -> Change:
    """It is verl's default, the critic's loader insists on it, and Ulysses works with no other."""
    from verl_compat.testing.backend import flash_attention

    return flash_attention.applied()


@contextmanager
def _engines() -> Iterator[None]:
    """The engines are listed for CUDA and NPUs only."""
    from verl.workers.engine import EngineRegistry

    with ExitStack() as stack:
        for strategies in EngineRegistry._engines.values():
            for devices in strategies.values():
                if "cuda" in devices:
                    stack.enter_context(mock.patch.dict(devices, cpu=devices["cuda"]))
        yield


# In order: verl's modules bind some of these names when they are imported, so the device comes first.
PATCHES = (
    Patch(_torch_cpu),
    Patch(_device),
    Patch(_platform, where="verl.plugin.platform"),
    Patch(_serving_platform),
    Patch(_offline_datasets),
    Patch(_replica),
    Patch(_adapter),
    Patch(_gloo, training=True),
    Patch(_scalar_gather, where="verl.workers.rollout.vllm_rollout.vllm_rollout_spmd", training=True),
    Patch(_padding),
    Patch(_reward_model, where="verl.experimental.reward_loop.router.naive_router"),
    Patch(_unpinned_offload, training=True),
    Patch(_flash_attention, training=True),
    Patch(_pinned_copy, training=True),
    Patch(_fsdp1, training=True),
    Patch(_fsdp1_full_weights, training=True),
    Patch(_megatron, training=True),
    Patch(_engines, where="verl.workers.engine_workers", training=True),
)

_active: set[Patch] = set()
_for_good = ExitStack()


@contextmanager
def applied(*, training: bool) -> Iterator[None]:
    """Apply the patches that are not yet active, and take those back on exit."""
    # First, since importing verl may run the plugin, which comes back here.
    importlib.import_module("verl")
    with ExitStack() as stack:
        for patch in PATCHES:
            if patch not in _active and (training or not patch.training) and lookup.exists(patch.where):
                stack.enter_context(patch.make())
                _active.add(patch)
                stack.callback(_active.discard, patch)
        yield


def install(*, training: bool) -> None:
    """Apply the patches for the rest of this process's life."""
    _for_good.enter_context(applied(training=training))


def install_in_engine() -> None:
    """For the processes that vLLM starts in a kept job. They import only the serving verl, with no plug-ins."""
    for make in (_torch_cpu, _serving_platform):
        _for_good.enter_context(make())
