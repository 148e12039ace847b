"""Writes a whole model as transformers stores it, and checks that transformers loads all of it."""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from verl_compat.checkpoints import saved_models
from verl_compat.errors import ConfigError
from verl_compat.exporting.weights import Weight, Weights, cut, in_memory, read_json, write_json, write_model
from verl_compat.installed.packages import at_least

_PACKED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj")


def write(folder: Path, weights: Weights, dtype: torch.dtype | None) -> None:
    """`folder` has the config already."""
    config, model = read_json(file := folder / "config.json"), _empty_model(folder)
    weights, is_tied = _without_copies(_turned_back(weights, config), model)
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights.values():
        sizes[weight.dtype] += math.prod(weight.shape)
    main = dtype or sizes.most_common(1)[0][0]
    if not is_tied:
        saved_models.set_everywhere(config, "tie_word_embeddings", False)
    # That was the job's choice. With flash attention here, the model would load only where that is installed.
    config.pop("attn_implementation", None)
    config["architectures"] = _architectures(config)
    saved_models.set_dtype(config, str(main).removeprefix("torch."))
    write_json(file, config)
    write_model(folder, _as_stored(weights, model, dtype), sizes.total() * main.itemsize)
    if model is not None:
        _check(folder, type(model))


def as_trained(folder: Path) -> Weights:
    """A stored model, with the names that it has in a job. Empty if it brings its own code."""
    kind = _class_of(folder)
    return in_memory(kind.from_pretrained(folder, torch_dtype="auto").state_dict()) if kind else {}


def check_tokenizer(folder: Path) -> None:
    file = folder / "tokenizer_config.json"
    if file.is_file() and "auto_map" not in read_json(file):
        try:
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # The tokenizers library raises plain Exception.
        except Exception as error:
            raise ConfigError(f"The checkpoint's tokenizer does not load: {error}") from error


def _class_of(folder: Path) -> type[PreTrainedModel] | None:
    """None for a model that brings its own code, which an export never runs."""
    config = read_json(folder / "config.json")
    name = _architectures(config)[0]
    if (kind := getattr(transformers, name, None)) is None and "auto_map" not in config:
        raise ConfigError(
            f"transformers {transformers.__version__} does not have {name}. Export it with the version that saved it, "
            f"{config.get('transformers_version')}."
        )
    return kind


def _architectures(config: saved_models.Settings) -> list[str]:
    """For some vision models, transformers 4.57 saves them with the language model."""
    if names := config.get("architectures") or (config.get("text_config") or {}).get("architectures"):
        return names
    raise ConfigError("The model's config.json does not name its class. Add it there, under architectures.")


def _empty_model(folder: Path) -> PreTrainedModel | None:
    if (kind := _class_of(folder)) is None:
        return None
    with torch.device("meta"):
        model = kind(kind.config_class.from_pretrained(folder, attn_implementation="eager"))
    model.tie_weights()
    return model


def _turned_back(weights: Weights, config: saved_models.Settings) -> Weights:
    """transformers 5 transposes Qwen3-VL's experts as it loads them, and saves them so. Version 4 cannot read that."""
    if config.get("model_type") != "qwen3_vl_moe":
        return weights
    outer, inner = (config["text_config"][key] for key in ("hidden_size", "moe_intermediate_size"))
    # Version 5 goes by the shapes, and so would misread square ones.
    turned = () if outer in (inner, 2 * inner) else (("gate_up", 2 * inner, outer), ("down", outer, inner))
    return {
        name: cut(weight, lambda experts: experts.mT.contiguous())
        if (packed := _PACKED.fullmatch(name)) and (packed[2], *weight.shape[1:]) in turned
        else weight
        for name, weight in weights.items()
    }


def _without_copies(weights: Weights, model: PreTrainedModel | None) -> tuple[Weights, bool]:
    """A tied weight is stored once. Also says whether training has kept such weights equal."""
    first: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False) if model else ()
    sources = {name: source for name, tensor in named if (source := first.setdefault(id(tensor), name)) != name}
    sources = {name: source for name, source in sources.items() if name in weights and source in weights}
    if all(_are_equal(weights[name], weights[source]) for name, source in sources.items()):
        return {name: weight for name, weight in weights.items() if name not in sources}, True
    return weights, False


def _are_equal(one: Weight, other: Weight) -> bool:
    """By checksums, so that two of the largest weights need not be in memory at once."""
    if one.checksums and one.checksums == other.checksums:
        return True
    return len({zlib.crc32(each.load().contiguous().view(torch.uint8).numpy().data) for each in (one, other)}) == 1


def _as_stored(
    weights: Weights, model: PreTrainedModel | None, dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    """One layer at a time. In memory transformers 5 has other names than in its files, and packs the experts."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()} if model else {}
    is_of_version_5 = at_least("transformers", 5)
    reverts = is_of_version_5 and all(shapes.get(name) == weight.shape for name, weight in weights.items())
    # A router's bias, for one, loses its effect in bfloat16.
    buffers = {name for name, _ in model.named_buffers()} if model else set()

    def load(name: str) -> Tensor:
        tensor = weights[name].load()
        return tensor.to(dtype) if dtype and tensor.is_floating_point() and name not in buffers else tensor

    for _, names in itertools.groupby(sorted(weights, key=_layer), _layer):
        if reverts:
            from transformers.core_model_loading import revert_weight_conversion

            yield from revert_weight_conversion(model, {name: load(name) for name in names}).items()
            continue
        for name in names:
            if (packed := _PACKED.fullmatch(name)) and f"{packed[1]}.0.down_proj.weight" in shapes:
                parts = packed[2].split("_")
                for number, expert in enumerate(load(name)):
                    for part, tensor in zip(parts, expert.chunk(len(parts)), strict=True):
                        yield f"{packed[1]}.{number}.{part}_proj.weight", tensor.clone()
            else:
                yield name, load(name)


def _layer(name: str) -> tuple[str, int]:
    match = re.match(r"(.+?)\.(\d+)\.", name)
    return (match[1], int(match[2])) if match else (name, 0)


def _check(folder: Path, kind: type[PreTrainedModel]) -> None:
    """transformers itself makes up what a folder lacks, and only logs that."""
    _, found = kind.from_pretrained(
        folder, device_map="meta", attn_implementation="eager", output_loading_info=True, ignore_mismatched_sizes=True
    )
    faults = {"missing_keys": "missing", "unexpected_keys": "not the model's", "mismatched_keys": "of another shape"}
    for key, fault in faults.items():
        if names := sorted(map(str, found[key])):
            raise ConfigError(
                f"The result would not load as {kind.__name__} under transformers {transformers.__version__}: "
                f"{len(names)} weights are {fault}, such as {names[0]}. Export the actor of a whole checkpoint, with "
                "the version of transformers that saved it."
            )
