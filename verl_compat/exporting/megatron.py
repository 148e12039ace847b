"""Reads a model that only Megatron's own format holds, with no Megatron, and gives it transformers' names.

That format is torch's distributed checkpoint. Each weight has its whole shape there, however the ranks had split it.
"""

from __future__ import annotations

import io
import itertools
import pickle
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from verl_compat.checkpoints.saved_models import Settings
from verl_compat.errors import ConfigError
from verl_compat.exporting.fsdp import RecordReader, damaged
from verl_compat.exporting.weights import Piece, Weight, Weights, cut, joined

#: For these, the names and cuts below are all that differs. Other models may, for one, shift their norms.
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe")
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
}
_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")
_EXPERTS = "mlp.experts.experts."
#: Applied in order. `{}` stands for each part of a fused weight.
_RENAMED = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention": "self_attn",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "linear_proj": "o_proj",
    "linear_qkv": "{}_proj",
    "linear_fc1": "{}_proj",
    "linear_fc2": "down_proj",
    "router": "gate",
    "shared_experts.gate_weight": "shared_expert_gate.weight",
    "shared_experts": "shared_expert",
}


def read(folder: Path, config: Settings) -> Weights:
    """Empty if the folder has no model."""
    stored = _pieces_in(folder) if (folder / ".metadata").is_file() else {}
    if stored and config.get("model_type") not in _MODEL_TYPES:
        raise ConfigError(
            f"{folder} has a {config.get('model_type')} model in Megatron's own format, from which only "
            f"{', '.join(_MODEL_TYPES)} can be exported. Resume the job with hf_model in its checkpoint.save_contents, "
            "and export the next checkpoint."
        )
    weights = {}
    for key, (shape, pieces) in stored.items():
        if key in _OUTSIDE_LAYERS:
            whole = joined(key, shape, pieces)
            # Megatron may pad the vocabulary.
            rows = config["vocab_size"] if len(shape) == 2 else None
            weights[_OUTSIDE_LAYERS[key]] = cut(whole, partial(_first_rows, rows))
        elif layer := _LAYER.fullmatch(key):
            # Layers that are all alike lie along a first axis, and experts along the next.
            depth = (layer[1] is None) + (_EXPERTS in key)
            for index, weight in _unstacked(key, shape, pieces, depth):
                inside = layer[2].replace(_EXPERTS, f"mlp.experts.{index[-1]}." if index else "")
                weights |= _renamed(f"model.layers.{layer[1] or index[0]}.{inside}", weight, config)
        else:
            weights[key] = joined(key, shape, pieces)
    return weights


def _pieces_in(folder: Path) -> dict[str, tuple[tuple[int, ...], list[Piece]]]:
    try:
        about = RecordReader(io.BytesIO((folder / ".metadata").read_bytes())).load().fields
    except (pickle.UnpicklingError, EOFError):
        raise damaged(folder / ".metadata") from None
    places = {(at.fields["fqn"], at.fields.get("offset")): place.fields for at, place in about["storage_data"].items()}
    found = {}
    for key, entry in about["state_dict_metadata"].items():
        if "chunks" in entry.fields and not key.startswith(("optimizer.", "chained_")) and "_extra_state" not in key:
            dtype = entry.fields["properties"].fields[0]
            chunks = [(chunk.fields["offsets"], chunk.fields["sizes"]) for chunk in entry.fields["chunks"]]
            pieces = [(at, Weight(size, dtype, partial(_load, folder, places[key, at]))) for at, size in chunks]
            found[key] = entry.fields["size"], pieces
    return found


def _load(folder: Path, place: Settings) -> Tensor:
    with (file := folder / place["relative_path"]).open("rb") as stream:
        stream.seek(place["offset"])
        try:
            return torch.load(io.BytesIO(stream.read(place["length"])), map_location="cpu", weights_only=True)
        except (RuntimeError, ValueError, EOFError, pickle.UnpicklingError):
            raise damaged(file) from None


def _unstacked(
    key: str, shape: tuple[int, ...], pieces: list[Piece], depth: int
) -> Iterator[tuple[tuple[int, ...], Weight]]:
    """No piece reaches over two layers or two experts."""
    for index, group in itertools.groupby(sorted(pieces, key=lambda piece: piece[0]), lambda piece: piece[0][:depth]):
        inner = [(at[depth:], cut(piece, lambda tensor: tensor[(0,) * depth])) for at, piece in group]
        yield index, joined(key, shape[depth:], inner)


def _renamed(name: str, weight: Weight, config: Settings) -> Weights:
    for theirs, ours in _RENAMED.items():
        name = name.replace(theirs, ours)
    if "{}" not in name:
        return {name: weight}
    if "self_attn" in name:
        # Each group has its queries, then one key and one value.
        groups = config.get("num_key_value_heads") or config["num_attention_heads"]
        shares = {"q": config["num_attention_heads"] // groups, "k": 1, "v": 1}
    else:
        groups, shares = 1, {"gate": 1, "up": 1}

    def part(number: int, fused: Tensor) -> Tensor:
        blocks = fused.unflatten(0, (groups, sum(shares.values()), -1))
        return blocks.split(list(shares.values()), dim=1)[number].flatten(0, 2).clone()

    return {name.format(letter): cut(weight, partial(part, number)) for number, letter in enumerate(shares)}


def _first_rows(count: int | None, tensor: Tensor) -> Tensor:
    return tensor[:count]
