"""A random Qwen2 of 27,000 parameters with a byte-level tokenizer, made without any download."""

from __future__ import annotations

import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TOOL_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

# A message without a role renders as nothing: verl 0.6 takes that rendering for the system prompt.
CHAT_TEMPLATE = (
    "{% for message in messages if message.role %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
).replace("\n", "{{ '\\n' }}")


def write_model(folder: Path) -> None:
    """Save the model and its tokenizer. The weights are the same each time."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([PAD, START, END])
    core.add_tokens(TOOL_TOKENS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=PAD,
        eos_token=END,
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )
    config = Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = Qwen2ForCausalLM(config)
        # Megatron splits the vocabulary evenly between its tensor-parallel ranks.
        tokenizer.add_tokens(["<unused>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        # A row of zeros would get a huge gradient from the first norm whenever the model samples this token.
        model.get_input_embeddings().weight.data[tokenizer.pad_token_id].normal_(std=config.initializer_range)
    # The letters start out alike, as in a trained model, so that the reward can be learned in a few steps.
    letters = tokenizer.convert_tokens_to_ids(list(string.ascii_letters))
    model.get_input_embeddings().weight.data[letters] += 0.035
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
