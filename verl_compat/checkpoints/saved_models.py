"""Makes a saved model's files mean the same to transformers 4 and 5.

Version 5 keeps all settings of the rotary embedding under `rope_parameters`. Version 4 does not look there, and takes
its defaults in silence. Version 5 reads the older keys too, so a file can have both.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError
from verl_compat.installed import choices

if TYPE_CHECKING:
    from omegaconf import DictConfig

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
        # A hidden folder holds the checkpoint that this one replaces.
        for folder in Path(checkpoint).glob(f"[!.]{pattern}"):
            _rewrite(folder / "config.json", _complete_model)
            _rewrite(folder / "tokenizer_config.json", _complete_tokenizer)


def refuse_misread(config: DictConfig) -> None:
    """Refuse a model that the installed transformers would run with other settings than the model's own.

    `override_config` is no way out, since the inference servers read the model's file by themselves.
    """
    from omegaconf import OmegaConf

    sections = ["actor_rollout_ref.model"]
    sections += ["actor_rollout_ref.ref.model"] if choices.needs_reference_policy(config) else []
    sections += ["critic.model"] if choices.needs_critic(config) else []
    for section in sections:
        model = OmegaConf.select(config, f"{section}.hf_config_path") or OmegaConf.select(config, f"{section}.path")
        if model and (file := _config_file(model)):
            _refuse_misread(file)


def _config_file(model: str) -> Path | None:
    """In a folder, or in the cache of the Hugging Face Hub."""
    from huggingface_hub import try_to_load_from_cache

    if (file := Path(model, "config.json").expanduser()).is_file():
        return file
    with suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(model, "config.json"), str):
            return Path(cached)
    return None


def _refuse_misread(file: Path) -> None:
    if b"rope_parameters" not in (text := file.read_bytes()) or _installed_major() >= 5:
        return
    if _major(settings := json.loads(text)) == 4:
        return
    fault = f"{file} keeps its rotary settings under rope_parameters, where transformers 4 does not look."
    for part in (part for part in _parts(settings) if part.get("rope_parameters")):
        if not (older := _older_keys(part)):
            raise ConfigError(f"{fault} It has no keys for these, so use a release of verl with transformers 5.")
        if missing := {key: value for key, value in older.items() if part.get(key) != value}:
            raise ConfigError(
                f"{fault} The model would run with that version's defaults. Add {json.dumps(missing)[1:-1]} beside "
                "that key, in this file or in a copy of the model."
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
    """Empty if version 4 has no keys for the settings."""
    rope, kind = part["rope_parameters"], part.get("model_type", "")
    if not any(isinstance(value, dict) for value in rope.values()):
        names = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
        names |= _OWN_NAMES.get(kind, {})
        return {old: rope[new] for new, old in names.items() if new in rope} | _scaling(rope, kind)
    layers = {name: value for name, value in rope.items() if value}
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
