"""An export has the checkpoint's weights, whatever saved them. None of this needs Ray."""

import json
import pickle
import shutil
import zipfile

import older_torch
import pytest
from click.testing import CliRunner
from small_checkpoints import EXPERTS, SIZES, assert_same_logits, loaded, saved, small_model

from verl_compat import ConfigError, cli, export

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.6.1", "0.9.1")]
SHARD = "actor/model_world_size_1_rank_0.pt"


@pytest.fixture
def step(tmp_path):
    return saved(small_model(tie_word_embeddings=True), tmp_path / "job/global_step_1")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my model [1]"


def stored(folder):
    from safetensors.torch import load_file

    return {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


def test_the_shards_of_each_torch_and_kind_of_fsdp_are_joined(tmp_path, out):
    from types import SimpleNamespace

    import torch

    model = older_torch.small_model()
    model.config.architectures = ["Qwen2ForCausalLM"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(2):
        older_torch.update(SimpleNamespace(model=model, optimizer=optimizer, lr_scheduler=SimpleNamespace(step=int)))
    steps = sorted(older_torch.unpack(tmp_path / "saved").glob("*/*/global_step_2"))

    assert len(steps) == 15
    for step in steps:
        model.config.save_pretrained(step / "actor/huggingface")
        torch.testing.assert_close(stored(export(step, out)), dict(model.named_parameters()))

    (step / "actor/model_world_size_2_rank_1.pt").unlink()
    with pytest.raises(ConfigError, match="lacks 1 of its 2 shards"):
        export(step, out)


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("qwen3_moe", EXPERTS, "mlp.experts.2.up_proj"),
        ("mixtral", {"num_local_experts": 3}, "block_sparse_moe.experts.2.w3"),
    ],
)
def test_experts_are_stored_as_both_versions_of_transformers_read_them(family, settings, name, tmp_path, out):
    model = small_model(family, **settings)

    export(saved(model, tmp_path / "step"), out)

    assert_same_logits(loaded(out), model)
    assert f"model.layers.1.{name}.weight" in stored(out)
    assert settings.items() <= json.loads((out / "config.json").read_text()).items()


def test_experts_in_the_other_versions_layout_are_exported(tmp_path, out):
    import torch

    model = small_model("qwen3_moe", **EXPERTS)
    model.save_pretrained(tmp_path / "model")
    state = stored(tmp_path / "model")
    is_version_4 = state.keys() == model.state_dict().keys()
    for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts") if is_version_4 else ():
        gate, up, down = (
            torch.stack([state.pop(f"{experts}.{number}.{part}_proj.weight") for number in range(3)])
            for part in ("gate", "up", "down")
        )
        state |= {f"{experts}.gate_up_proj": torch.cat([gate, up], dim=1), f"{experts}.down_proj": down}

    assert_same_logits(loaded(export(saved(model, tmp_path / "step", state), out)), model)


def test_the_experts_of_a_vision_model_lie_as_transformers_4_reads_them(tmp_path, out):
    from transformers import Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration as Model

    rope = {"rope_type": "default", "mrope_section": [1, 1, 0]}
    text = SIZES | EXPERTS | {"moe_intermediate_size": 12, "rope_scaling": rope, "pad_token_id": 0}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    model = Model(Qwen3VLMoeConfig(text_config=text, vision_config=vision, architectures=[Model.__name__]))

    export(saved(model, tmp_path / "step"), out)

    assert stored(out)["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (3, 16, 24)
    assert_same_logits(Model.from_pretrained(out), model)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_the_config_names_the_dtype_of_the_weights_and_no_attention_kernel(dtype, step, out):
    file = step / "actor/huggingface/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": "float16", "attn_implementation": "absent"}))

    config = json.loads((export(step, out, dtype=dtype) / "config.json").read_text())

    assert {str(weight.dtype) for weight in stored(out).values()} == {f"torch.{dtype or 'float32'}"}
    assert config["dtype"] == config["torch_dtype"] == (dtype or "float32")
    assert loaded(out)
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_a_large_model_gets_several_files_and_is_read_from_them(step, out, monkeypatch):
    monkeypatch.setattr("verl_compat.exporting.weights._FILE_BYTES", (1, 4000))

    assert len(list(export(step, out).glob("model-0*-of-0*.safetensors"))) > 2
    # As Megatron saves from 0.9.0.
    shutil.copytree(out, step.with_name("other") / "actor/model/huggingface")
    assert_same_logits(loaded(export(step.with_name("other"), out)), small_model(tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("model.norm.weight"), "1 weights are missing, such as model.norm.weight"),
        (lambda state: state.update(score=state["model.norm.weight"] * 2), "not the model's, such as score"),
        (lambda state: state.update({"model.norm.weight": state["model.norm.weight"][:4]}), "of another shape"),
        (lambda state: state["model.norm.weight"][3:].fill_(float("nan")), "model.norm.weight has NaN"),
        (lambda state: state["model.norm.weight"].fill_(1e6), "too large for float16"),
    ],
)
def test_a_wrong_result_gets_no_name_and_replaces_nothing(change, message, step, out):
    model = small_model()
    change(state := model.state_dict())
    wrong = saved(model, step.with_name("global_step_2"), state)

    with pytest.raises(ConfigError, match=message):
        export(wrong, out, dtype="float16")
    assert [file.name for file in out.parent.iterdir()] == ["job"]

    before = {file: file.read_bytes() for file in export(step, out).iterdir()}
    with pytest.raises(ConfigError, match=message):
        export(wrong, out, dtype="float16")
    assert {file: file.read_bytes() for file in out.iterdir()} == before


@pytest.mark.parametrize("name", ["README.md", "config.json"])
def test_a_file_that_the_user_added_or_changed_is_never_lost(name, step, out):
    (export(step, out) / name).write_text("mine")

    with pytest.raises(ConfigError, match=f"has {name}, which no export wrote or"):
        export(step, out)
    with pytest.raises(ConfigError, match="is a file"):
        export(step, out / name)
    assert (out / name).read_text() == "mine"


def test_the_draft_of_a_killed_export_is_cleared_and_that_of_a_running_one_is_not(step, out):
    from verl_compat.exporting.folder import drafting

    with drafting(out), pytest.raises(ConfigError, match="Another export is writing"):
        export(step, out)
    (out / ".verl_compat_draft").mkdir()
    (out / ".verl_compat_draft/7.part").touch()

    assert not list(export(step, out).rglob("*.part"))


def test_a_damaged_shard_is_named(step, out):
    whole = (step / SHARD).read_bytes()
    with zipfile.ZipFile(step / SHARD) as archive:
        place = whole.index(archive.read(next(name for name in archive.namelist() if name.endswith("data/0"))))

    for content in (whole[:-100], whole[:place] + b"\1\2\3\4" + whole[place + 4 :]):
        (step / SHARD).write_bytes(content)
        with pytest.raises(ConfigError, match=r"rank_0\.pt is cut short or damaged"):
            export(step, out)


def test_code_that_a_shard_names_is_not_run(step, out):
    class Touch:
        def __reduce__(self):
            return open, (str(step / "touched"), "w")

    with zipfile.ZipFile(step / SHARD, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"weight": Touch()}))

    with pytest.raises(ConfigError, match="weight is not saved as FSDP1 or FSDP2"):
        export(step, out)
    assert not (step / "touched").exists()


def test_the_command_exports_and_names_the_next_step_for_a_wrong_call(step, out):
    def call(*arguments):
        result = CliRunner().invoke(cli.main, ["export", *map(str, arguments)])
        return result.exit_code, result.output

    def refusal(*arguments):
        status, text = call(*arguments)
        assert status == 2
        return text

    (step.parent / "latest_checkpointed_iteration.txt").write_text("1")
    assert f"such as {step}" in refusal(step.parent, out)
    assert "There is no folder" in refusal(step / "absent", out)
    assert "no LoRA adapter" in refusal(step, out, "--lora", "adapter")
    assert "s3://" in refusal(step, "s3://models/mine")
    assert call(step / "actor", out, "--dtype", "bfloat16")[0] == 0
    assert loaded(out)
    (step / SHARD).unlink()
    assert "must have model or hf_model" in refusal(step, out)
    (step / ".new").mkdir()
    assert "has not ended" in refusal(step, out)
    for wrong in ({"lora": "merged"}, {"dtype": "int8"}):
        with pytest.raises(ConfigError, match="must be"):
            export(step, out, **wrong)


def test_megatrons_own_format_is_cut_into_transformers_weights(tmp_path, out):
    """`test_trained.py` has the files of Megatron itself."""
    import torch
    import torch.distributed.checkpoint as distributed

    model = small_model("llama", num_hidden_layers=1)
    layer, step = model.model.layers[0], tmp_path / "step"
    attention = [getattr(layer.self_attn, f"{letter}_proj").weight.view(2, -1, 16) for letter in "qkv"]
    in_layer = {
        "self_attention.linear_qkv.weight": torch.cat(attention, dim=1).flatten(0, 1),
        "self_attention.linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
        "self_attention.linear_proj.weight": layer.self_attn.o_proj.weight,
        "mlp.linear_fc1.weight": torch.cat([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight]),
        "mlp.linear_fc1.layer_norm_weight": layer.post_attention_layernorm.weight,
        "mlp.linear_fc2.weight": layer.mlp.down_proj.weight,
    }
    state = {f"decoder.layers.{name}": weight[None] for name, weight in in_layer.items()} | {
        "embedding.word_embeddings.weight": torch.cat([model.model.embed_tokens.weight, torch.ones(8, 16)]),
        "output_layer.weight": model.lm_head.weight,
        "decoder.final_layernorm.weight": model.model.norm.weight,
        "optimizer.state.exp_avg.output_layer.weight": torch.ones(3),
    }
    distributed.save({name: weight.detach() for name, weight in state.items()}, checkpoint_id=step / "actor/dist_ckpt")
    model.config.save_pretrained(step / "actor/huggingface")

    assert_same_logits(loaded(export(step, out)), model)

    # As verl alone saves from 0.9.0.
    base = (step / "actor/huggingface").rename(tmp_path / "base")
    (step / "actor/model").mkdir()
    (step / "actor/dist_ckpt").rename(step / "actor/model/dist_ckpt")
    with pytest.raises(ConfigError, match=r"has no config.* --base-model"):
        export(step, out)
    assert_same_logits(loaded(export(step, out, base_model=base)), model)

    (base / "config.json").write_text('{"model_type": "gemma3"}')
    with pytest.raises(ConfigError, match="Resume the job with hf_model"):
        export(step, out, base_model=base)
