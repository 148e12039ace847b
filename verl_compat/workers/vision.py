"""What verl's FSDP engine needs changed to train a vision model as its legacy workers did. This runs in the worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from verl_compat.installed import traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from tensordict import TensorDict
    from torch.nn import Module

    from verl_compat.installed.protocols import Original

_ENGINE = "verl.workers.engine.fsdp.transformer_impl"


def prepare(*, freeze: bool) -> None:
    """Before the worker builds its models."""
    _mend_batch.apply()
    _mend_micro_batch.apply()
    _unwrap_features.apply()
    if freeze:
        _freeze_tower.apply()


@patch(f"{_ENGINE}:FSDPEngine._build_fsdp_module", when=traits.ENGINE_WORKERS)
def _freeze_tower(wrap: Any, module: Module) -> Module:
    """The engine workers ignore `actor.freeze_vision_tower`."""
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithValueHead

    engine = wrap.__self__
    if (tower := _tower(module)) is not None and not isinstance(engine, FSDPEngineWithValueHead):
        tower.requires_grad_(False)
        # Without it FSDP1 cannot hold frozen and trained weights together. The config is frozen too.
        vars(engine.engine_config)["use_orig_params"] = True
    return wrap(module)


@patch(f"{_ENGINE}:FSDPEngine._build_fsdp_module", when=traits.ENGINE_WORKERS)
def _unwrap_features(wrap: Original, module: Module) -> Module:
    """Under transformers 5, Qwen2-VL and Qwen2.5-VL fail on a micro-batch with no picture: verl expects a tensor."""
    if (tower := _tower(module)) is not None and tower.config.model_type.startswith(("qwen2_vl", "qwen2_5_vl")):
        tower.register_forward_hook(lambda _tower, _inputs, output: getattr(output, "pooler_output", output))
    return wrap(module)


def _tower(model: Module) -> Module | None:
    """By the name under which the legacy workers look for it."""
    return next((part for name, part in model.named_modules() if name.rpartition(".")[2] == "visual"), None)


@patch("verl.utils.tensordict_utils:maybe_fix_3d_position_ids", when=traits.MENDS_POSITION_IDS)
def _mend_batch(_mend: Original, data: TensorDict) -> None:
    """When all rows are equally long, torch nests a vision model's position ids by another axis than verl assumes."""
    _nest_by_token(data)


@patch(f"{_ENGINE}:FSDPEngineWithLMHead.prepare_model_inputs", when=traits.ENGINE_WORKERS)
def _mend_micro_batch(prepare_inputs: Original, micro_batch: TensorDict, *args: object, **options: object) -> object:
    """The same befalls a micro-batch of equally long rows, or of one row, on 0.7."""
    _nest_by_token(micro_batch)
    return prepare_inputs(micro_batch, *args, **options)


def _nest_by_token(data: TensorDict) -> None:
    """Each row has several position ids for a token. They must lie as (ids of a token, tokens of all rows)."""
    import torch

    positions = data.get("position_ids", None)
    if positions is None or not positions.is_nested or positions.dim() != 3:
        return
    values, tokens = positions.values(), data["input_ids"]
    if values.shape[1] != len(tokens.values()) or positions.offsets()[-1] != values.shape[1]:
        values = torch.cat(values.chunk(len(data)), dim=1)
    data["position_ids"] = torch.nested.nested_tensor_from_jagged(values, tokens.offsets(), jagged_dim=2)
