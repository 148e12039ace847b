"""Random models of about 30,000 parameters with a byte-level tokenizer, made without any download."""

from __future__ import annotations

import copy
import json
import string
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TOOL_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

# A message without a role renders as nothing: verl 0.6 takes that rendering for the system prompt.
CHAT_TEMPLATE = (
    "{% for message in messages if message.role %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
).replace("\n", "{{ '\\n' }}")

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
# Megatron splits the vocabulary evenly between its tensor-parallel ranks.
_UNUSED = "<unused>"
_VISION_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
_VISION_CONTENT = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}"
)


def write_model(folder: Path) -> None:
    """Save a Qwen2 and its tokenizer. The weights are the same each time."""
    tokenizer = _tokenizer()
    config = Qwen2Config(**_settings(tokenizer))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = Qwen2ForCausalLM(config)
        tokenizer.add_tokens([_UNUSED])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        # A row of zeros would get a huge gradient from the first norm whenever the model samples this token.
        model.get_input_embeddings().weight.data[tokenizer.pad_token_id].normal_(std=config.initializer_range)
    _favour_letters(model.get_input_embeddings().weight.data, tokenizer)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def write_moe_model(folder: Path) -> Path:
    """Save a Qwen3-MoE with four experts in each layer, for `tiny_job(model=...)`."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    tokenizer = _tokenizer()
    tokenizer.add_tokens([_UNUSED])
    experts = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": True}
    config = Qwen3MoeConfig(**_settings(tokenizer), **experts, head_dim=8)
    # The experts weigh enough that a server without them shows. The router is sure of itself, so that it matters
    # little when rounding changes its last choice.
    _save(Qwen3MoeForCausalLM, config, tokenizer, folder, {".experts.": 0.09, ".mlp.gate.": 0.5})
    return folder


def write_vision_model(folder: Path) -> Path:
    """Save a Qwen2.5-VL and the settings of its processor, which needs torchvision to load."""
    from transformers import AutoConfig, Qwen2_5_VLForConditionalGeneration

    tokenizer = _tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(_VISION_TOKENS.values())})
    tokenizer.add_tokens([_UNUSED])
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ message.content }}", _VISION_CONTENT)
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "fullatt_block_indexes": [0]}
    files = {
        # As Qwen publishes them, which is the form that transformers 4 and 5 both read.
        "config.json": {
            **_settings(tokenizer),
            **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()},
            "architectures": [Qwen2_5_VLForConditionalGeneration.__name__],
            "model_type": "qwen2_5_vl",
            "bos_token_id": tokenizer.pad_token_id,
            "rope_theta": 10000.0,
            "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]},
            "vision_config": {**tower, "out_hidden_size": _SIZES["hidden_size"]},
        },
        "preprocessor_config.json": {
            "processor_class": "Qwen2_5_VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "min_pixels": 56 * 56,
            "max_pixels": 112 * 112,
        },
    }
    config = AutoConfig.for_model(**copy.deepcopy(files["config.json"]))
    # The pictures weigh enough that a server or a trainer without them shows.
    _save(
        Qwen2_5_VLForConditionalGeneration,
        config,
        tokenizer,
        folder,
        {"visual.": 0.2, ".v_proj.": 0.15, ".o_proj.": 0.15},
    )
    # The processor of transformers 4 takes no other class.
    tokenizer_file = json.loads((folder / "tokenizer_config.json").read_text())
    files["tokenizer_config.json"] = {**tokenizer_file, "tokenizer_class": "Qwen2Tokenizer"}
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings, indent=2))
    return folder


def _tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([PAD, START, END])
    core.add_tokens(TOOL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=PAD,
        eos_token=END,
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def _settings(tokenizer: PreTrainedTokenizerFast) -> dict[str, int]:
    tokens = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    return {**_SIZES, **tokens, "vocab_size": len(tokenizer)}


def _favour_letters(embedding: torch.Tensor, tokenizer: PreTrainedTokenizerFast) -> None:
    """The letters start out alike, as in a trained model, so that the reward can be learned in a few steps."""
    embedding[tokenizer.convert_tokens_to_ids(list(string.ascii_letters))] += 0.035


def _save(
    model_class: type[PreTrainedModel],
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerFast,
    folder: Path,
    spreads: Mapping[str, float],
) -> None:
    """The weights are drawn by their names in the file, since transformers 4 and 5 lay them out differently."""
    with torch.random.fork_rng(devices=[]):
        model_class(config).save_pretrained(folder)
    file = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for name, weight in weights.items():
        if weight.dim() > 1:
            spread = next((value for part, value in spreads.items() if part in name), 0.02)
            weight.normal_(std=spread, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    _favour_letters(weights["model.embed_tokens.weight"], tokenizer)
    save_file(weights, file, {"format": "pt"})
    tokenizer.save_pretrained(folder)
