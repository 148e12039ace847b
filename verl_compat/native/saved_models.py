"""Makes a saved model's files mean the same to transformers 4 and 5.

Version 5 keeps all settings of the rotary embedding under `rope_parameters`. Version 4 does not look there, and takes
its defaults in silence. Version 5 reads the older keys too, so a file can have both.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from verl_compat.errors import VerlCompatWarning

Settings = dict[str, Any]

# Models whose older keys have names of their own.
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_OWN_NAMES = {"gpt_neox": _NEOX, "gpt_neox_japanese": _NEOX}
_GEMMA = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_BERT = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_THETA_OF_LAYERS = {"gemma3_text": _GEMMA, "gemma3n_text": _GEMMA, "modernbert": _BERT, "modernbert-decoder": _BERT}


def make_portable(checkpoint: str | os.PathLike[str]) -> None:
    """Complete the configs of the models that have just been saved under `checkpoint`."""
    for pattern in ("*/huggingface", "*/model/huggingface"):
        for folder in Path(checkpoint).glob(pattern):
            _rewrite(folder / "config.json", _complete_model)
            _rewrite(folder / "tokenizer_config.json", _complete_tokenizer)


def warn_if_misread(model: str | None) -> None:
    """Tell the user if the installed transformers would start from other settings than the model's own."""
    file = Path(model or "", "config.json").expanduser()
    if not model or not file.is_file() or b"rope_parameters" not in (text := file.read_bytes()):
        return
    if _installed_major() >= 5:
        return
    parts = [part for part in _parts(json.loads(text)) if part.get("rope_parameters")]
    missing = {key: value for part in parts for key, value in _older_keys(part).items() if part.get(key) != value}
    if missing:
        warnings.warn(
            f"{file} keeps its rotary settings under rope_parameters, where transformers 4 does not look, so the "
            f"model would run with that version's defaults. Add {json.dumps(missing)[1:-1]} beside that key.",
            VerlCompatWarning,
            stacklevel=4,
        )


def stores_experts_otherwise(folder: Path, saved_one_by_one: bool) -> bool:
    """Whether the installed transformers differs from the saved model in having a module for each expert."""
    file = folder / "config.json"
    if not file.is_file() or _major(json.loads(file.read_bytes())) in (None, _installed_major()):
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
    for part in [part for part in _parts(config) if part.get("rope_parameters")]:
        if (_major(config) or 5) >= 5:
            part.update(_older_keys(part))
        else:
            # Version 4 only passed this key on from the first model, and trained with the older ones.
            del part["rope_parameters"]


def _older_keys(part: Settings) -> Settings:
    rope, kind = part["rope_parameters"], part.get("model_type", "")
    if not any(isinstance(value, dict) for value in rope.values()):
        names = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
        names |= _OWN_NAMES.get(kind, {})
        return {old: rope[new] for new, old in names.items() if new in rope} | _scaling(rope, kind)
    layers = {name: value for name, value in rope.items() if value}
    names = _THETA_OF_LAYERS.get(kind) or dict.fromkeys(layers, "rope_theta")
    if len({(names[name], layer.get("rope_theta")) for name, layer in layers.items()}) > len(set(names.values())):
        warnings.warn(
            f"A {kind} model has rotary settings for each kind of layer, which transformers 4 cannot read. "
            "Load it with transformers 5.",
            VerlCompatWarning,
            stacklevel=2,
        )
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


def _rewrite(file: Path, complete: Callable[[Settings], None]) -> None:
    if not file.is_file():
        return
    text = file.read_bytes()
    complete(settings := json.loads(text))
    if settings != json.loads(text):
        # In one move, so that a stop cannot leave half a file.
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
        draft.replace(file)


def _parts(config: Settings) -> Iterator[Settings]:
    """The config, and those of the models inside it."""
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _parts(value)


def _major(config: Settings) -> int | None:
    version = config.get("transformers_version")
    return int(version.partition(".")[0]) if version else None


def _installed_major() -> int:
    import transformers

    return int(transformers.__version__.partition(".")[0])
