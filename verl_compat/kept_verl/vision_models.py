"""A kept verl replaces parts of Qwen's vision models with its own code, which uses the insides of transformers 4."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from verl_compat.errors import ConfigError
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, ProcessorMixin
    from transformers.utils import ModelOutput

#: By the processor's class: the module of verl's that has the positions of transformers 4.
_POSITIONS = {"Qwen2VLProcessor": "qwen2_vl", "Qwen2_5_VLProcessor": "qwen2_vl", "Qwen3VLProcessor": "qwen3_vl"}


@patch("verl.models.transformers.monkey_patch:apply_monkey_patch")
def prepare_model(apply: Original, model: PreTrainedModel, *args: object, **options: object) -> object:
    """verl's attention reads `rope_scaling`, which transformers 5 has renamed. GLM-4V's has changed beyond that."""
    if model.config.model_type == "glm4v":
        raise ConfigError("The kept verl's code for GLM-4V does not fit transformers 5. Run this job without --keep.")
    for module in model.modules():
        if "rope_parameters" in vars(module):
            module.rope_scaling = module.rope_parameters
    return apply(model, *args, **options)


@patch("verl.models.transformers.qwen2_vl:_get_input_embeds", only_there=True)
def embed_for_qwen2(embed: Original, model: PreTrainedModel, *args: object, **options: object) -> object:
    """The vision tower of transformers 5 returns an object, and verl expects the features."""
    with model.visual.register_forward_hook(lambda _tower, _inputs, output: output.pooler_output):
        return embed(model, *args, **options)


@patch("verl.models.transformers.qwen3_vl:_get_input_embeds", only_there=True)
def embed_for_qwen3(embed: Original, model: PreTrainedModel, *args: object, **options: object) -> object:
    """The vision tower of transformers 5 returns an object, and verl expects the features of each depth."""

    def features(_tower: object, _inputs: object, output: ModelOutput) -> tuple[Tensor, list[Tensor]]:
        return output["pooler_output"], output.get("deepstack_features", [])

    with model.visual.register_forward_hook(features):
        return embed(model, *args, **options)


@patch("verl.utils.model:extract_multi_modal_inputs")
def drop_token_types(
    extract: Original, batch_data: list[dict[str, Tensor] | None], *args: object, **options: object
) -> object:
    """Processors now also return a type for each token. verl would join those rows, whose lengths differ."""
    # The engine workers wrap each row in a NonTensorData.
    unwrapped = (getattr(row, "data", row) for row in batch_data)
    rows = [row and {key: value for key, value in row.items() if key != "mm_token_type_ids"} for row in unwrapped]
    return extract(rows, *args, **options)


@patch("verl.utils.tokenizer:hf_processor")
def keep_positions(make: Original, *args: object, **options: object) -> ProcessorMixin | None:
    """From 0.7.0 verl borrows the model's `get_rope_index`, which now takes other arguments and counts videos anew."""
    processor: ProcessorMixin | None = make(*args, **options)
    if hasattr(processor, "get_rope_index") and type(processor).__name__ in _POSITIONS:
        processor.get_rope_index = partial(_positions, processor)  # type: ignore[union-attr]
    return processor


def _positions(
    processor: ProcessorMixin,
    input_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    attention_mask: Tensor | None = None,
    second_per_grid_ts: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """verl asks for one sequence at a time."""
    name = type(processor).__name__
    (ids,) = input_ids
    if name == "Qwen2VLProcessor" and video_grid_thw is not None:
        # verl's function counts two positions for a second, and this model counts one for a frame.
        second_per_grid_ts = video_grid_thw.new_ones(len(video_grid_thw)) / 2
    positions = import_module(f"verl.models.transformers.{_POSITIONS[name]}").get_rope_index(
        processor,
        ids,
        image_grid_thw=image_grid_thw,
        video_grid_thw=video_grid_thw,
        second_per_grid_ts=second_per_grid_ts,
        attention_mask=None if attention_mask is None else attention_mask[0],
    )
    return positions.unsqueeze(1), None


PATCHES = (prepare_model, embed_for_qwen2, embed_for_qwen3, drop_token_types, keep_positions)
