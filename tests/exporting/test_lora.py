"""A merged model and an exported adapter both compute what PEFT computed in the job."""

import json

import older_torch
import pytest
from small_checkpoints import EXPERTS, assert_same_logits, loaded, saved, small_model, with_lora

from verl_compat import ConfigError, export

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.6.1", "0.9.1")]
TIED = {"tie_word_embeddings": True}


def assert_exports(model, step, base, **options):
    from peft import PeftModel

    assert_same_logits(loaded(export(step, step.with_name("merged"), **options)), model)
    adapter = export(step, step.with_name("adapter"), lora="adapter", **options)
    assert_same_logits(PeftModel.from_pretrained(base, adapter), model)
    assert not (adapter / "config.json").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {r"1\.mlp\.up_proj": 1}},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "o_proj"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["norm"]},
    ],
    ids=["patterns", "dora", "tied embedding", "tied head"],
)
def test_each_setting_of_peft_is_kept(settings, tmp_path):
    model = with_lora(small_model(**TIED), **settings)

    assert_exports(model, saved(model, tmp_path / "step"), small_model(**TIED))


@pytest.mark.parametrize("recorded", [True, False])
def test_an_adapter_on_experts_is_kept(recorded, tmp_path):
    model = with_lora(small_model("qwen3_moe", **EXPERTS))
    step = saved(model, tmp_path / "step", recorded=recorded)

    assert_exports(model, step, small_model("qwen3_moe", **EXPERTS), lora_alpha=6)


def test_alpha_is_asked_for_unless_verl_has_noted_it(tmp_path):
    model = with_lora(small_model(), target_modules=r".*\.0\.self_attn\.[qv]_proj")
    step = saved(model, tmp_path / "step", recorded=False)
    # What verl's merger leaves.
    (old := step / "actor/lora_adapter/adapter_config.json").parent.mkdir()
    old.write_text('{"r": 2, "lora_alpha": 0, "target_modules": ["q_proj"]}')

    for lora in ("merge", "adapter"):
        with pytest.raises(ConfigError, match="as lora_alpha= or --lora-alpha"):
            export(step, tmp_path / "merged", lora=lora)
    with pytest.raises(ConfigError, match="above 0"):
        export(step, tmp_path / "merged", lora_alpha=0)
    assert_exports(model, step, small_model(), lora_alpha=6.0)

    (step / "actor/lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"}')
    assert_exports(model, step, small_model())
    with pytest.raises(ConfigError, match="trained with lora_alpha 6, not 16"):
        export(step, tmp_path / "merged", lora_alpha=16)

    config = model.peft_config["default"].to_dict()
    old.write_text(json.dumps(config | {"target_modules": list(config["target_modules"])}))
    assert_exports(model, step, small_model())


def test_settings_that_cannot_be_known_or_merged_are_refused(tmp_path):
    model = with_lora(small_model(), rank_pattern={"q_proj": 5})
    with pytest.raises(ConfigError, match=r"Copy adapter_config\.json"):
        export(saved(model, tmp_path / "old", recorded=False), tmp_path / "out", lora_alpha=6)

    model = with_lora(small_model(), lora_bias=True, target_modules=["q_proj"])
    with pytest.raises(ConfigError, match=r"Cannot merge .*lora_B\.default\.bias"):
        export(saved(model, tmp_path / "new"), tmp_path / "out")


def test_a_checkpoint_of_only_the_adapter_is_merged_into_its_base(tmp_path):
    small_model("qwen3_moe", **EXPERTS).save_pretrained(base := tmp_path / "base")
    model = with_lora(small_model("qwen3_moe", **EXPERTS))
    step = saved(model, tmp_path / "step", {k: v for k, v in model.state_dict().items() if "lora_" in k})

    with pytest.raises(ConfigError, match="as base_model= or --base-model"):
        export(step, tmp_path / "merged")
    with pytest.raises(ConfigError, match="is the model that the adapter was trained on"):
        export(step, base, base_model=base)
    (step / "verl_compat.json").write_text(json.dumps({"base_model": str(base)}))
    assert_exports(model, step, loaded(base))


def test_an_older_hf_model_with_pefts_names_is_mended(tmp_path):
    from safetensors.torch import save_file

    model = with_lora(small_model())
    model.config.save_pretrained(folder := tmp_path / "step/actor/huggingface")
    save_file(model.state_dict(), folder / "model.safetensors")

    assert_exports(model, tmp_path / "step", small_model(), lora_alpha=6)


def test_verls_manager_saves_a_merged_hf_model_and_the_adapters_settings(tmp_path):
    def model_with(**settings):
        return with_lora(small_model(**TIED), **settings)

    def save():
        from omegaconf import OmegaConf
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

        from verl_compat.checkpoints import hf_model

        hf_model.install(None)
        contents = OmegaConf.create({"save_contents": ["model", "hf_model"], "load_contents": ["model"]})
        for name, settings in kinds.items():
            model = fully_shard(model_with(**settings), mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",)))
            manager = FSDPCheckpointManager(model, None, None, checkpoint_config=contents)
            manager.save_checkpoint(local_path=str(tmp_path / name / "actor"))
            assert model.config.tie_word_embeddings

    from verl_compat.checkpoints import saved_models

    kinds = {
        "head": {"target_modules": ["lm_head", "q_proj"]},
        "bias": {"target_modules": ["q_proj"], "lora_bias": True},
    }
    older_torch.on_ranks(save)
    saved_models.make_portable(tmp_path / "head")

    assert_same_logits(loaded(tmp_path / "head/actor/huggingface"), model_with(**kinds["head"]))
    assert_exports(model_with(**kinds["head"]), tmp_path / "head", small_model(**TIED))
    assert not list(tmp_path.glob("bias/actor/huggingface/*.safetensors"))
