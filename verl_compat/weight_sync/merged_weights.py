"""Makes an FSDP worker send its weights with the LoRA adapter added in. This runs in the worker.

One weight is merged at a time, into a new tensor, so the model is never changed or copied whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.lora import Linear, LoraLayer
from torch.distributed.tensor import DTensor
from verl.utils.device import get_device_id
from verl.utils.fsdp_utils import load_fsdp_model_to_gpu, offload_fsdp_model_to_cpu, replace_lora_wrapper
from verl.utils.model import convert_weight_keys

from verl_compat.errors import ConfigError
from verl_compat.installed import traits
from verl_compat.installed.patching import patch
from verl_compat.weight_sync import experts

if TYPE_CHECKING:
    from torch.nn import Module
    from verl.workers.engine.fsdp import FSDPEngine

    from verl_compat.installed.protocols import Original

Weights = Iterator[tuple[str, torch.Tensor]]
#: All ranks call it to get one merged weight.
Maker = Callable[[], torch.Tensor]
Stream = Callable[[Iterable[tuple[str, Maker]]], Weights]

_PEFT_PREFIX, _FSDP_WRAPPER = "base_model.model.", "_fsdp_wrapped_module"


def install(worker: Any) -> None:
    if getattr(worker, "sends_merged_lora", False):
        return
    worker.sends_merged_lora = True
    engine = getattr(worker.actor, "engine", None)
    module = worker.actor_module_fsdp if engine is None else engine.module
    _scales(module)
    stream = partial(_gathered, _layer_name(worker, module))
    if engine is not None:
        _give_merged_weights.on(engine, engine, stream)
        return
    worker.base_sync_done = True
    _collect_merged_weights.apply()
    _send_merged_weights.on(worker.rollout, stream)


@patch("verl.workers.engine.fsdp.transformer_impl:FSDPEngine.get_per_tensor_param", when=~traits.SENDS_MERGED_LORA)
def _give_merged_weights(engine: FSDPEngine, stream: Stream, *_: object, **__: object) -> tuple[Weights, None]:
    """Where the rollout cannot get a LoRA adapter, it would sample from the base model."""
    module = engine.module
    if not getattr(engine, "_uses_fsdp2_cpu_offload_policy", False):
        load_fsdp_model_to_gpu(module)
    makers = convert_weight_keys(_makers(module), _peft_model(module))
    if engine._is_offload_param:
        offload_fsdp_model_to_cpu(module)
    return experts.one_by_one(stream(makers.items()), module), None


@patch("verl.workers.fsdp_workers:collect_lora_params", when=traits.LEGACY_WORKERS, only_there=True)
def _collect_merged_weights(_: Original, module: Module, base_sync_done: bool, **__: object) -> dict[str, Maker]:
    """A legacy worker syncs in one method. It must get the merged weights where it collects the LoRA adapter."""
    return _makers(module) if base_sync_done else {}


@patch("verl.workers.rollout.base:BaseRollout.update_weights", when=traits.LEGACY_WORKERS)
async def _send_merged_weights(
    stream: Stream,
    update: Original,
    makers: Iterable[tuple[str, Maker]],
    peft_config: object = None,
    base_sync_done: bool = False,
    **options: object,
) -> None:
    """A legacy worker would send the merged weights as a LoRA adapter, and the base model in another call."""
    if base_sync_done:
        await update(stream(makers), **options)


def _layer_name(worker: object, module: Module) -> Callable[[str], str]:
    # A vLLM inside the worker has wrapped its layers for an adapter.
    if getattr(getattr(worker, "rollout", None), "lora_config", None):
        return partial(replace_lora_wrapper, peft_config=_peft_model(module).peft_config["default"])
    return str


def _gathered(rename: Callable[[str], str], makers: Iterable[tuple[str, Maker]]) -> Weights:
    return ((rename(name), make()) for name, make in makers)


def _peft_model(module: Module) -> Module:
    return getattr(module, _FSDP_WRAPPER, module)


def _scales(module: Module) -> dict[str, float]:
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


def _makers(module: Module) -> dict[str, Maker]:
    """By the names that the base model has."""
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
