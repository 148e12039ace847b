"""A config that transformers 5 has saved, as the installed transformers reads it."""

import json

import pytest

from verl_compat.checkpoints import saved_models

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LINEAR = {"rope_type": "linear", "factor": 8.0}
PLAIN = {"rope_type": "default", "rope_theta": 123456.0}
LAYERS = {"full_attention": {**LINEAR, "rope_theta": 123456.0}, "sliding_attention": {**PLAIN, "rope_theta": 77.0}}


def saved(folder, name="config.json", **settings):
    file = folder / "actor/huggingface" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"transformers_version": "5.10.4", **settings}))
    return file


def portable(folder, name="config.json", **settings):
    file = saved(folder, name, **settings)
    saved_models.make_portable(folder)
    return json.loads(file.read_text())


@pytest.mark.verl
@pytest.mark.parametrize(
    ("kind", "rope", "older"),
    [
        ("qwen2", PLAIN, {"rope_theta": 123456.0, "rope_scaling": None}),
        ("qwen3", {**YARN, "rope_theta": 5.0}, {"rope_theta": 5.0, "rope_scaling": YARN}),
        ("gpt_neox", {**PLAIN, "partial_rotary_factor": 0.5}, {"rope_theta": 123456.0, "partial_rotary_factor": 0.5}),
        ("gemma3_text", LAYERS, {"rope_theta": 123456.0, "rope_local_base_freq": 77.0, "rope_scaling": LINEAR}),
    ],
)
def test_the_installed_transformers_reads_the_same_rotary_settings(kind, rope, older, tmp_path):
    import transformers

    portable(tmp_path, model_type=kind, rope_parameters=rope)
    read = transformers.AutoConfig.from_pretrained(tmp_path / "actor/huggingface")

    if transformers.__version__.startswith("4"):
        assert {key: getattr(read, key) for key in older} == older
    else:
        assert read.rope_parameters == rope


def test_plain_settings_beside_those_of_the_layers_are_passed_over(tmp_path):
    rope = {**LAYERS, "rope_type": "default", "rope_theta": None}

    assert portable(tmp_path, model_type="gemma3_text", rope_parameters=rope)["rope_local_base_freq"] == 77.0


def test_the_number_of_experts_is_under_both_names(tmp_path):
    config = {"model_type": "qwen3_moe", "num_local_experts": 4}

    assert portable(tmp_path, **config)["num_experts"] == 4
    assert '"num_experts": 4' in next(saved_models.changes_for_version_4("model", {"config.json": config}))


def test_the_language_model_inside_is_tied_as_version_5_tied_the_whole(tmp_path):
    config = portable(tmp_path, tie_word_embeddings=False, text_config={"tie_word_embeddings": True})

    assert config["text_config"] == {"tie_word_embeddings": False}


def test_the_models_inside_a_model_are_completed(tmp_path):
    config = portable(tmp_path, text_config={"rope_parameters": {**PLAIN, "mrope_section": [2, 1, 1]}})

    assert config["text_config"]["rope_theta"] == 123456.0
    assert config["text_config"]["rope_scaling"] == {"rope_type": "default", "mrope_section": [2, 1, 1]}


def test_transformers_4_saves_only_what_it_trained_with(tmp_path):
    config = portable(tmp_path, transformers_version="4.57.6", rope_theta=10000.0, rope_parameters=PLAIN)

    assert config == {"transformers_version": "4.57.6", "rope_theta": 10000.0}


def test_what_transformers_4_cannot_be_told_is_left_as_it_is(tmp_path):
    assert "rope_theta" not in portable(tmp_path, model_type="new", rope_parameters=LAYERS)


@pytest.mark.verl
def test_the_installed_transformers_reads_the_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    from verl_compat.testing.model import START, write_model

    write_model(tmp_path / "actor/huggingface")
    (tmp_path / "actor/huggingface/config.json").unlink()
    portable(tmp_path, "tokenizer_config.json", tokenizer_class="TokenizersBackend", extra_special_tokens=[START])

    assert START in AutoTokenizer.from_pretrained(tmp_path / "actor/huggingface").all_special_tokens
