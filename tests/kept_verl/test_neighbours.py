"""The expected values are those of transformers 4.57."""

import json
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from verl_compat.errors import ConfigError
from verl_compat.kept_verl import text_models, vision_models

pytestmark = pytest.mark.verl
SIZES = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}


@pytest.fixture
def transformers():
    if version("transformers").startswith("4."):
        pytest.skip("the mends are for transformers 5")
    with ExitStack() as stack:
        for mend in (*text_models.PATCHES, *vision_models.PATCHES):
            stack.enter_context(mend.apply())
        yield sys.modules["transformers"]


@pytest.fixture
def folder(transformers, tmp_path):
    from verl_compat.testing.model import write_model

    write_model(tmp_path)
    return tmp_path


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_installing_imports_no_neighbour_and_mends_each_as_it_comes():
    pytest.importorskip("uvloop")
    program = """
import asyncio, sys
from verl_compat.kept_verl import neighbours
neighbours.install()
assert not {"torch", "transformers", "verl", "ray", "uvloop"} & sys.modules.keys()
import uvloop
asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
assert asyncio.get_event_loop() is asyncio.get_event_loop()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_removed_auto_class_answers(transformers):
    assert transformers.AutoModelForVision2Seq is transformers.AutoModelForImageTextToText


def test_an_actor_that_calls_a_mended_function_can_be_sent(transformers):
    from ray import cloudpickle
    from verl.utils import hf_processor

    assert cloudpickle.loads(cloudpickle.dumps(lambda: hf_processor))() is hf_processor


def test_a_chat_template_gives_token_ids_unless_a_dict_is_asked_for(transformers, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat)
    assert tokenizer.decode(ids) == "<|im_start|>user\nHi<|im_end|>\n"
    assert tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"] == ids


def test_batch_decode_of_one_sequence_gives_each_token(transformers, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode("ab<|im_end|>")
    assert tokenizer.batch_decode(ids) == ["a", "b", "<|im_end|>"]
    assert tokenizer.batch_decode([ids, ids], skip_special_tokens=True) == ["ab", "ab"]


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces_and_bos(transformers, folder, model_type):
    edit(folder / "config.json", model_type=model_type)
    named = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|im_start|>", "add_bos_token": True}
    edit(folder / "tokenizer_config.json", **named)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.decode(tokenizer.encode("a b\n")) == "<|im_start|>a b\n"
    assert tokenizer.padding_side == "left"


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, "float32"),
        ({"dtype": "float16"}, "float16"),
        ({"torch_dtype": "float16"}, "float16"),
        ({"torch_dtype": "auto"}, "bfloat16"),
    ],
)
def test_a_model_loads_in_float32_unless_told_otherwise(transformers, folder, options, dtype):
    edit(folder / "config.json", dtype="bfloat16")
    for kind in (transformers.AutoModelForCausalLM, transformers.Qwen2ForCausalLM):
        assert str(kind.from_pretrained(folder, **options).dtype) == f"torch.{dtype}"


def test_a_projects_own_model_keeps_the_buffers_that_it_computes(transformers, folder):
    import torch

    class Scaled(transformers.Qwen2ForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("scales", torch.arange(100.0), persistent=False)

    own, plain = Scaled.from_pretrained(folder), transformers.Qwen2ForCausalLM.from_pretrained(folder)
    assert own.scales.tolist() == list(range(100))
    assert own.lm_head.weight is own.model.embed_tokens.weight
    assert torch.equal(own(torch.tensor([[1, 2]])).logits, plain(torch.tensor([[1, 2]])).logits)


def test_the_layers_to_wrap_are_a_list_of_those_that_the_model_holds(transformers, monkeypatch):
    monkeypatch.setattr(transformers.Qwen2PreTrainedModel, "_no_split_modules", ["Absent", "Qwen2DecoderLayer"])
    assert transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SIZES))._no_split_modules == ["Qwen2DecoderLayer"]


def test_overrides_reach_the_settings_that_have_moved(transformers):
    from verl.utils.model import update_model_config

    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
    config = transformers.Qwen2Config(**SIZES, rope_parameters=yarn)
    update_model_config(config, {"rope_scaling": None})
    assert (config.rope_parameters, config.rope_theta) == ({"rope_type": "default", "rope_theta": 500.0}, 500.0)
    config = transformers.Qwen2_5_VLConfig()
    update_model_config(config, override_config_kwargs={"rope_theta": 7.0, "attention_dropout": 0.5})
    assert (config.text_config.rope_parameters["rope_theta"], config.text_config.attention_dropout) == (7.0, 0.5)


def test_lora_on_fused_experts_is_refused_and_on_attention_is_not(transformers):
    from peft import LoraConfig, get_peft_model

    config = transformers.Qwen3MoeConfig(**SIZES, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
    get_peft_model(transformers.Qwen3MoeForCausalLM(config), LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ConfigError, match="Leave the experts out"):
        get_peft_model(transformers.Qwen3MoeForCausalLM(config), LoraConfig(target_modules="all-linear"))


def test_verls_code_for_qwen_vl_gets_features_and_rope_scaling(transformers):
    import torch
    from verl.models.transformers import qwen2_vl

    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = {**SIZES, "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}}
    model = transformers.Qwen2_5_VLModel(transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision))
    ids = torch.tensor([[1, 2]])
    embedded, _ = qwen2_vl._get_input_embeds(model, ids)
    assert torch.equal(embedded, model.get_input_embeddings()(ids))
    vision_models.prepare_model.around(lambda model: None)(model)
    assert model.language_model.layers[0].self_attn.rope_scaling["mrope_section"] == [1, 1, 2]


def test_glm_4v_is_refused():
    with pytest.raises(ConfigError, match="GLM-4V"):
        vision_models.prepare_model.around(print)(SimpleNamespace(config=SimpleNamespace(model_type="glm4v")))


def test_token_types_of_unequal_lengths_are_not_joined():
    from tensordict import NonTensorData

    rows = [{"pixel_values": 1, "mm_token_type_ids": [0, 1]}, None]
    for given in (rows, map(NonTensorData, rows)):
        assert vision_models.drop_token_types.around(list)(given) == [{"pixel_values": 1}, None]


@pytest.mark.parametrize(("name", "times"), [("Qwen2VLProcessor", [1, 2, 3]), ("Qwen2_5_VLProcessor", [1, 3, 4])])
def test_the_text_after_a_video_counts_on_from_its_last_frame(transformers, name, times):
    import torch

    tokens = {"<|vision_start|>": 1, "<|image_pad|>": 2, "<|video_pad|>": 3}
    parts = {"tokenizer": SimpleNamespace(convert_tokens_to_ids=tokens.get), "get_rope_index": None}
    kind = type(name, (), {**parts, "image_processor": SimpleNamespace(merge_size=2)})
    ids = torch.tensor([[1, 3, 3, 9]])
    positions, _ = vision_models.keep_positions.around(kind)().get_rope_index(
        input_ids=ids, attention_mask=torch.ones_like(ids), video_grid_thw=torch.tensor([[2, 2, 2]])
    )
    assert positions.shape == (3, 1, 4)
    assert positions[0, 0, 1:].tolist() == times
