"""Makes an FSDP worker send its weights with the LoRA adapter added in. This runs in the worker.

One weight is merged at a time, into a new tensor, so the model is never changed or copied whole.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear, LoraLayer
from torch.distributed.tensor import DTensor
from verl.utils.device import get_device_id
from verl.utils.fsdp_utils import load_fsdp_model_to_gpu, offload_fsdp_model_to_cpu, replace_lora_wrapper
from verl.utils.model import convert_weight_keys

from verl_compat.errors import ConfigError

Weights = Iterator[tuple[str, torch.Tensor]]
_PEFT_PREFIX, _FSDP_WRAPPER = "base_model.model.", "_fsdp_wrapped_module"


def install(worker: Any) -> None:
    if getattr(worker, "sends_merged_lora", False):
        return
    worker.sends_merged_lora = True
    engine = getattr(worker.actor, "engine", None)
    module = worker.actor_module_fsdp if engine is None else engine.module
    _scales(module)
    stream = partial(_gathered, _layer_name(worker, module))
    if engine is None:
        _in_legacy_worker(worker, stream)
        return

    def get_per_tensor_param(*_: Any, **__: Any) -> tuple[Weights, None]:
        if not getattr(engine, "_uses_fsdp2_cpu_offload_policy", False):
            load_fsdp_model_to_gpu(module)
        makers = convert_weight_keys(_makers(module), _peft_model(module))
        if engine._is_offload_param:
            offload_fsdp_model_to_cpu(module)
        return stream(makers.items()), None

    engine.get_per_tensor_param = get_per_tensor_param


def _in_legacy_worker(worker: Any, stream: Callable[[Any], Weights]) -> None:
    """Its `rollout_mode` is one block. It gets our weights where it collects the adapter, and hands them on."""
    source = vars(importlib.import_module("verl.workers.fsdp_workers"))
    source["collect_lora_params"] = lambda module, base_sync_done, **_: _makers(module) if base_sync_done else {}
    worker.base_sync_done = True
    update = worker.rollout.update_weights

    async def update_weights(makers: Any, peft_config: Any = None, base_sync_done: bool = False, **rest: Any) -> None:
        # The other call would bring the base model.
        if base_sync_done:
            await update(stream(makers), **rest)

    worker.rollout.update_weights = update_weights


def _layer_name(worker: Any, module: Any) -> Callable[[str], str]:
    # A vLLM inside the worker has wrapped its layers for an adapter.
    if getattr(getattr(worker, "rollout", None), "lora_config", None):
        return partial(replace_lora_wrapper, peft_config=_peft_model(module).peft_config["default"])
    return str


def _gathered(rename: Callable[[str], str], makers: Iterable[tuple[str, Callable[[], torch.Tensor]]]) -> Weights:
    return ((rename(name), make()) for name, make in makers)


def _peft_model(module: Any) -> Any:
    return getattr(module, _FSDP_WRAPPER, module)


def _scales(module: Any) -> dict[str, float]:
    scales = {}
    for path, layer in module.named_modules():
        # FSDP1's wrappers only pass attributes on, so they are no LoraLayer.
        if isinstance(layer, LoraLayer):
            if type(layer) is not Linear or layer.fan_in_fan_out or layer.use_dora.get("default"):
                raise ConfigError(
                    f"On this verl the rollout gets merged weights, and only plain LoRA on linear layers can be "
                    f"merged, which {path} is not. Take it out of target_modules, or move to verl 0.9.0 or later."
                )
            scales[".".join(part for part in path.split(".") if part != _FSDP_WRAPPER)] = layer.scaling["default"]
    return scales


def _makers(module: Any) -> dict[str, Callable[[], torch.Tensor]]:
    """For each of the base model's names, a function that all ranks must call to get the merged weight."""
    state, scales = module.state_dict(), _scales(module)

    def make(name: str) -> torch.Tensor:
        weight = _whole(state[name])
        layer = name.removesuffix(".base_layer.weight")
        if layer in scales:
            down, up = (_whole(state[f"{layer}.lora_{part}.default.weight"]).float() for part in "AB")
            weight = torch.addmm(weight.float(), up, down, alpha=scales[layer]).to(weight.dtype)
        # As verl's own merge: a whole model in float32 would double what a sync sends.
        return weight.bfloat16() if isinstance(state[name], DTensor) and weight.dim() > 1 else weight

    return {
        name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", "."): partial(make, name)
        for name in state
        if ".lora_" not in name
    }


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().to(get_device_id())
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
