"""Makes a saved model's files mean the same to transformers 4 and 5.

Version 5 keeps all settings of the rotary embedding under `rope_parameters`. Version 4 does not look there, and takes
its defaults in silence. Version 5 reads the older keys too, so a file can have both.
"""

from __future__ import annotations

import copy
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_compat.errors import ConfigError
from verl_compat.installed.packages import at_least

Settings = dict[str, Any]

CONFIGS = _MODEL, _TOKENIZER = "config.json", "tokenizer_config.json"
# Models whose older keys have names of their own.
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_OWN_NAMES = {"gpt_neox": _NEOX, "gpt_neox_japanese": _NEOX}
_GEMMA = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_BERT = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_THETA_OF_LAYERS = {"gemma3_text": _GEMMA, "gemma3n_text": _GEMMA, "modernbert": _BERT, "modernbert-decoder": _BERT}
#: By model type, the keys that version 5 writes under a new name, and their names in version 4.
_RENAMED = {
    kind: {"num_local_experts": "num_experts"}
    for kind in ("qwen3_moe", "qwen3_vl_moe_text", "qwen3_omni_moe_talker_text")
}
_TIED = "tie_word_embeddings"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def make_portable(checkpoint: str | os.PathLike[str]) -> None:
    """Complete the configs of the models that have just been saved under `checkpoint`."""
    for pattern in ("*/huggingface", "*/model/huggingface"):
        for name in CONFIGS:
            # A hidden folder holds the checkpoint that this one replaces.
            for file in Path(checkpoint).glob(f"[!.]{pattern}/{name}"):
                _rewrite(file)


def set_dtype(config: Settings, dtype: str) -> None:
    """transformers before 4.56 reads only the second key."""
    for key in ("dtype", "torch_dtype"):
        set_everywhere(config, key, dtype)


def set_everywhere(config: Settings, key: str, value: object) -> None:
    """In the config, and in those inside it that have the key."""
    for part in _parts(config):
        if part is config or (key in part and "model_type" in part):
            part[key] = value


def completed(name: str, settings: Settings) -> Settings:
    """A copy of what one of the `CONFIGS` holds, which both versions read alike."""
    (_complete_model if name == _MODEL else _complete_tokenizer)(settings := copy.deepcopy(settings))
    return settings


def changes_for_version_4(model: str, files: Mapping[str, Settings]) -> Iterator[str]:
    """What the `CONFIGS` of a model lack, in words. Refuses a model whose settings that version has no keys for."""
    config, tokenizer = (files.get(name, {}) for name in CONFIGS)
    for part in [part for part in _parts(config) if part.get("rope_parameters") and _major(config) != 4]:
        if not (older := _older_keys(part)):
            raise ConfigError(
                f"{model} keeps its rotary settings under rope_parameters, and transformers 4 has no keys for them. "
                "Use a release of verl with transformers 5."
            )
        if missing := {key: value for key, value in older.items() if part.get(key) != value}:
            yield f"add {json.dumps(missing)[1:-1]} beside rope_parameters in {_MODEL}"
    for part in _parts(config):
        if missing := _unlike_version_5(part, config):
            yield f"set {json.dumps(missing)[1:-1]} for {part.get('model_type')} in {_MODEL}"
    if added := {key: value for key, value in completed(_TOKENIZER, tokenizer).items() if tokenizer.get(key) != value}:
        yield f"put {json.dumps(added)[1:-1]} in place of the newer keys in {_TOKENIZER}"


def stores_experts_otherwise(folder: Path, saved_one_by_one: bool) -> bool:
    """Whether the installed transformers differs from the saved model in having a module for each expert."""
    file = folder / "config.json"
    saved_by = _major(json.loads(file.read_bytes())) if file.is_file() else None
    if saved_by is None or (saved_by >= 5) == at_least("transformers", 5):
        return False
    import torch
    from transformers import AutoConfig, AutoModel

    try:
        with torch.device("meta"):
            model = AutoModel.from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except ValueError:
        # The model brings its own code, which is the same for both versions.
        return False
    return any(".experts.0." in name for name in model.state_dict()) != saved_one_by_one


def _complete_model(config: Settings) -> None:
    for part in list(_parts(config)):
        part.update(_unlike_version_5(part, config))
    for part in [part for part in _parts(config) if part.get("rope_parameters")]:
        if (_major(config) or 5) >= 5:
            part.update(_older_keys(part))
        else:
            # Version 4 only passed this key on from the first model, and trained with the older ones.
            del part["rope_parameters"]


def _unlike_version_5(part: Settings, config: Settings) -> Settings:
    """The keys, apart from the rotary ones, that version 4 needs in this part of `config`."""
    names = _RENAMED.get(part.get("model_type", ""), {})
    needed = {old: part[new] for new, old in names.items() if new in part and old not in part}
    # Version 5 ties a vision model's head by the outer key, and version 4 by the inner one.
    is_read_otherwise = part is config.get("text_config") and _major(config) != 4 and _TIED in config
    return needed | (
        {_TIED: config[_TIED]} if is_read_otherwise and part.get(_TIED, config[_TIED]) != config[_TIED] else {}
    )


def _older_keys(part: Settings) -> Settings:
    """Empty if version 4 has no keys for the settings."""
    rope, kind = part["rope_parameters"], part.get("model_type", "")
    if not any(isinstance(value, dict) for value in rope.values()):
        names = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
        names |= _OWN_NAMES.get(kind, {})
        return {old: rope[new] for new, old in names.items() if new in rope} | _scaling(rope, kind)
    # If a model has no layer of one of the kinds, version 5 adds plain settings beside theirs.
    layers = {name: value for name, value in rope.items() if value and isinstance(value, dict)}
    names = _THETA_OF_LAYERS.get(kind) or dict.fromkeys(layers, "rope_theta")
    if len({(names[name], layer.get("rope_theta")) for name, layer in layers.items()}) > len(set(names.values())):
        return {}
    thetas = {names[name]: layer["rope_theta"] for name, layer in layers.items() if "rope_theta" in layer}
    return thetas | _scaling(layers.get("full_attention", {}), kind)


def _scaling(rope: Settings, kind: str) -> Settings:
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    if all(key in ("rope_type", "type") and value == "default" for key, value in scaling.items()):
        return {"rope_scaling": None}
    if kind.startswith(("phi3", "phi4")) and "long_factor" in scaling and not {"factor", "attention_factor"} & {*rope}:
        # Version 4 refuses any other key for these, and the others only repeat what the config says beside them.
        scaling = {"type": "longrope", **{key: scaling[key] for key in ("short_factor", "long_factor")}}
    return {"rope_scaling": scaling}


def _complete_tokenizer(config: Settings) -> None:
    """Version 4 fails on these two, and version 5 reads their older forms."""
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")


def _rewrite(file: Path) -> None:
    settings = completed(file.name, saved := json.loads(file.read_bytes()))
    # FSDP's `hf_model` says bfloat16 whatever it holds, and transformers 5 rounds to what the config says.
    if file.name == _MODEL and (dtype := _stored_dtype(file.parent)):
        set_dtype(settings, dtype)
    if settings != saved:
        # In one move, so that a stop cannot leave half a file.
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
        draft.replace(file)


def _stored_dtype(folder: Path) -> str | None:
    """That of most of the folder's values, if it has weights."""
    counts: Counter[str] = Counter()
    for file in folder.glob("*.safetensors"):
        from safetensors import SafetensorError, safe_open

        # Another node may still be writing the file.
        with suppress(SafetensorError, FileNotFoundError), safe_open(file, "numpy") as stored:
            for tensor in map(stored.get_slice, stored.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return _DTYPES.get(counts.most_common(1)[0][0]) if counts else None


def _parts(config: Settings) -> Iterator[Settings]:
    """The config, and those of the models inside it."""
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _parts(value)


def _major(config: Settings) -> int | None:
    saved_by = config.get("transformers_version")
    return int(saved_by.partition(".")[0]) if saved_by else None
