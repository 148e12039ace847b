"""Small models of several families, and checkpoints of them as FSDP saves them on one rank."""

import json

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    # Large, so that every weight shows in the logits.
    "initializer_range": 0.3,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def small_model(family="qwen2", **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | settings))
    model.config.architectures = [type(model).__name__]
    return model.eval()


def with_lora(model, **settings):
    """As if it had been trained."""
    import peft

    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(model, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += weight.data.clone().normal_(std=0.1)
    return model.eval()


def saved(model, folder, state=None, *, recorded=True):
    import torch

    model.config.save_pretrained(folder / "actor/huggingface")
    torch.save(model.state_dict() if state is None else state, folder / "actor/model_world_size_1_rank_0.pt")
    (folder / "actor/fsdp_config.json").write_text('{"FSDP_version": 1, "world_size": 1}')
    if recorded and hasattr(model, "peft_config"):
        (folder / "actor/peft_config.json").write_text(json.dumps(model.peft_config["default"].to_dict(), default=list))
    return folder


def loaded(folder):
    from transformers import AutoModelForCausalLM

    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def assert_same_logits(model, other):
    import torch

    tokens = torch.arange(36).view(3, 12)
    torch.testing.assert_close(model(tokens).logits, other(tokens).logits, atol=2e-4, rtol=1e-4)
