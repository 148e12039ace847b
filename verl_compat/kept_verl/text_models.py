"""Gives tokenizers and models the meaning that they had in transformers 4, for which a kept verl was written."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.errors import ConfigError
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PreTrainedConfig, PreTrainedModel

#: Names that the root of transformers has lost, each with the name that does its work now.
_RENAMED = {"AutoModelForVision2Seq": "AutoModelForImageTextToText"}
#: In transformers 4 these padded on the left, and only these read `add_bos_token` and `add_eos_token`.
_LLAMA_LIKE = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
#: In transformers 4 their configs passed each setting on to `text_config`.
_FLAT_CONFIGS = ("qwen2_vl", "qwen2_5_vl")


@patch("transformers.utils.import_utils:_LazyModule.__getattr__")
def answer_older_names(look_up: Original, name: str) -> object:
    """transformers replaces its root module while it loads, so a name that is set on that module would be lost."""
    return look_up(_RENAMED.get(name, name))


@patch("transformers.tokenization_utils_base:PreTrainedTokenizerBase.apply_chat_template")
def return_token_ids(apply: Original, *args: object, **options: object) -> object:
    """transformers 5 returns a dict by default. Its length is 2, so a filter on the length of prompts passes all."""
    return apply(*args, **{"return_dict": False, **options})


@patch("transformers.tokenization_utils_base:PreTrainedTokenizerBase.batch_decode")
def decode_each(batch_decode: Original, sequences: Iterable[object], *args: object, **options: object) -> list[str]:
    """Given one sequence, transformers 5 returns its whole text, and not a text for each token."""
    return [batch_decode.__self__.decode(one, *args, **options) for one in sequences]  # type: ignore[attr-defined]


@patch("transformers.tokenization_utils_tokenizers:TokenizersBackend.convert_to_native_format")
def tokenize_as_saved(convert: Original, **options: object) -> object:
    """transformers 5 splits text by the rules of the tokenizer's class, and not by those in tokenizer.json.

    A byte-level tokenizer that names Llama's class, as DeepSeek's do, then loses every space.
    """
    # This runs no remote code: here the flag only says that the file is to be taken whole.
    return convert(**{**options, "trust_remote_code": True})


@patch("transformers.tokenization_utils_base:PreTrainedTokenizerBase._from_pretrained")
def add_tokens_as_saved(load: Original, files: Mapping[str, str | None], *args: object, **options: object) -> object:
    """transformers 5 ignores `add_bos_token` in tokenizer_config.json, and may choose a class that pads elsewhere."""
    file = files.get("tokenizer_config_file")
    saved = json.loads(Path(file).read_text("utf-8")) if file else {}
    if str(saved.get("tokenizer_class")).startswith(_LLAMA_LIKE):
        kept = {key: saved[key] for key in ("add_bos_token", "add_eos_token", "padding_side") if key in saved}
        options = {"padding_side": "left", **kept, **options}
    return load(files, *args, **options)


@patch("transformers.modeling_utils:PreTrainedModel.from_pretrained")
def load_in_full_precision(load: Original, *args: object, **options: object) -> object:
    """By default transformers 5 keeps the checkpoint's dtype. In bfloat16 an optimizer's small steps round to zero."""
    import torch

    if not (options.get("dtype") or options.get("torch_dtype")):
        options["dtype"] = torch.get_default_dtype()
    return load(*args, **options)


@patch("transformers.models.auto.configuration_auto:AutoConfig.from_pretrained")
def pass_dtype_on(load: Original, *args: object, **options: object) -> object:
    """An Auto class moves the dtype into the config, where the model cannot tell it from the checkpoint's own."""
    loaded = load(*args, **options)
    if options.get("return_unused_kwargs") and (dtype := options.get("dtype") or options.get("torch_dtype")):
        loaded[1]["dtype"] = dtype
    return loaded


@patch("transformers.modeling_utils:PreTrainedModel.get_init_context")
def compute_buffers(choose: Original, *args: object, **options: object) -> list[object]:
    """transformers 5 builds buffers without values. Only its own models know how to compute them afterwards."""
    import torch
    from accelerate import init_empty_weights

    contexts: list[object] = choose(*args, **options)
    if choose.__self__.__module__.startswith("transformers."):  # type: ignore[attr-defined]
        return contexts
    return [init_empty_weights(include_buffers=False) if isinstance(one, torch.device) else one for one in contexts]


@patch("transformers.modeling_utils:PreTrainedModel._move_missing_keys_from_meta_to_device")
def keep_buffers(move: Original, *args: object, **options: object) -> None:
    """It puts uninitialised memory in place of each buffer that a checkpoint lacks, such as rotary frequencies."""
    model: PreTrainedModel = move.__self__  # type: ignore[attr-defined]
    computed = {name: buffer for name, buffer in model.named_non_persistent_buffers() if not buffer.is_meta}
    move(*args, **options)
    for name, buffer in computed.items():
        model.get_buffer(name).copy_(buffer)


@patch("transformers.modeling_utils:PreTrainedModel.post_init")
def list_layers_to_wrap(post_init: Original) -> None:
    """transformers 5 makes a set of them, with classes that the model may not hold. The FSDP wrappers take neither."""
    post_init()
    model: PreTrainedModel = post_init.__self__  # type: ignore[attr-defined]
    held = {type(module).__name__ for module in model.modules()}
    model._no_split_modules = sorted(held.intersection(model._no_split_modules or ()))


@patch("verl.utils.model:update_model_config")
def override_where_it_is_read(
    update: Original, module_config: PreTrainedConfig, override_config_kwargs: Mapping[str, object]
) -> None:
    """transformers 5 has moved `rope_theta`, and a Qwen2-VL's text settings. An override of those would do nothing."""
    overrides, is_flat = override_config_kwargs, getattr(module_config, "model_type", None) in _FLAT_CONFIGS
    text = module_config.text_config if is_flat else module_config
    theta = overrides.get("rope_theta", (getattr(text, "rope_parameters", None) or {}).get("rope_theta"))
    update(module_config, overrides)
    if is_flat:
        update(text, {key: value for key, value in overrides.items() if hasattr(text, key)})
    if theta and hasattr(text, "rope_parameters") and overrides.keys() & {"rope_theta", "rope_scaling"}:
        text.rope_parameters = {**(text.rope_parameters or {}), "rope_theta": theta}
        text.standardize_rope_params()
    if theta:
        # Up to 0.7.1, verl's Megatron workers read it here.
        text.rope_theta = theta


@patch("peft.mapping_func:get_peft_model")
def refuse_lora_on_fused_experts(
    adapt: Original, model: PreTrainedModel, peft_config: LoraConfig, *args: object, **options: object
) -> object:
    """transformers 5 fuses a layer's experts. peft then adapts the fused tensors, which is another model to train."""
    asked = getattr(peft_config, "target_parameters", None)
    adapted = adapt(model, peft_config, *args, **options)
    if not asked and (fused := getattr(adapted.active_peft_config, "target_parameters", None)):
        raise ConfigError(
            f"LoRA would adapt {', '.join(sorted(fused))}. transformers 5 stores these experts fused, so the kept verl "
            "would train other adapters than it did before. Leave the experts out, as with "
            "actor_rollout_ref.model.target_modules=[q_proj,k_proj,v_proj,o_proj]."
        )
    return adapted


PATCHES = (
    answer_older_names,
    return_token_ids,
    decode_each,
    tokenize_as_saved,
    add_tokens_as_saved,
    load_in_full_precision,
    pass_dtype_on,
    compute_buffers,
    keep_buffers,
    list_layers_to_wrap,
    override_where_it_is_read,
    refuse_lora_on_fused_experts,
)
