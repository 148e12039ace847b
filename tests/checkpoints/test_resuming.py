"""What is said about a checkpoint before any worker starts."""

import json
import re
import warnings
from contextlib import nullcontext
from importlib.util import find_spec

import pytest

import verl_compat
from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.checkpoints import resuming

pytestmark = pytest.mark.verl

ACTOR = "actor_rollout_ref.actor"


@pytest.fixture
def saved(tmp_path):
    """The files of an FSDP2 checkpoint of one rank, with no tensors in them."""
    import torch

    folder = tmp_path / "checkpoints/global_step_2"
    (folder / "actor").mkdir(parents=True)
    for part in ("model", "optim", "extra_state"):
        torch.save({"model.layers.0.q_proj.weight": None}, folder / f"actor/{part}_world_size_1_rank_0.pt")
    torch.save({"samples_yielded": 8}, folder / "data.pt")
    (folder / "actor/fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": 1}))
    folder.with_name("latest_checkpointed_iteration.txt").write_text("2")
    return folder


def check_quietly(config):
    with warnings.catch_warnings():
        warnings.simplefilter("error", VerlCompatWarning)
        resuming.check(config)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trainer.n_gpus_per_node=2", "saved with world size 1, and this job has world size 2"),
        ("algorithm.adv_estimator=gae", "has no critic"),
        ("actor_rollout_ref.model.lora_rank=8", "saved without a LoRA adapter"),
    ],
)
def test_run_refuses_a_job_that_does_not_fit_before_it_starts_ray(setting, message, saved, tiny_job, monkeypatch):
    from verl_compat.trainer import launcher

    monkeypatch.setattr(launcher, "launch", lambda *_: pytest.fail("the job was started"))
    check_quietly(tiny_job())
    with pytest.raises(ConfigError, match=message):
        verl_compat.run(tiny_job(setting))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trainer.default_local_dir=hdfs://store/saved", "would take that for a local folder"),
        ("trainer.default_hdfs_dir=hdfs://store/saved", "verl cannot resume from there"),
    ],
)
def test_a_remote_folder_is_refused(setting, message, tiny_job):
    with pytest.raises(ConfigError, match=message):
        verl_compat.run(tiny_job(setting))


def test_another_strategy_is_refused(saved, tiny_job):
    config = tiny_job()
    (saved / "actor/fsdp_config.json").write_text(json.dumps({"FSDP_version": 1, "world_size": 1}))
    with pytest.raises(ConfigError, match="saved by fsdp, and fsdp2 cannot load it"):
        resuming.check(config)

    config.actor_rollout_ref.actor.strategy = "megatron"
    with pytest.raises(ConfigError, match="saved by FSDP"):
        resuming.check(config)


@pytest.mark.parametrize("layout", [["dist_ckpt"], ["optimizer/dist_ckpt", "extra/dist_ckpt"]], ids=["old", "split"])
def test_a_megatron_layout_loads_only_on_its_own_releases(layout, saved, tiny_job):
    for file in (saved / "actor").iterdir():
        file.unlink()
    for name in layout:
        (saved / "actor" / name).mkdir(parents=True)
        (saved / "actor" / name / "common.pt").touch()
    config = tiny_job()
    with pytest.raises(ConfigError, match="saved by Megatron"):
        resuming.check(config)

    config.actor_rollout_ref.actor.strategy = "megatron"
    if verl_compat.detect().release.startswith("0.9") == (len(layout) == 2):
        check_quietly(config)
    else:
        with pytest.raises(ConfigError, match="has the Megatron layout of verl"):
            resuming.check(config)


@pytest.mark.parametrize("kind", ["dp_reshardable", "fully_sharded_model_space"])
def test_megatrons_optimizer_is_refused_in_a_format_that_cannot_be_loaded(kind, saved, tiny_job):
    import torch

    release = verl_compat.detect().release
    for file in (saved / "actor").iterdir():
        file.unlink()
    for name in ["optimizer/dist_ckpt", "extra/dist_ckpt"] if release.startswith("0.9") else ["dist_ckpt"]:
        (saved / "actor" / name).mkdir(parents=True)
        torch.save({"optimizer": {"param_state_sharding_type": kind}}, saved / "actor" / name / "common.pt")
    config = tiny_job()
    config.actor_rollout_ref.actor.strategy = "megatron"

    is_refused = release < "0.7.1" if kind == "dp_reshardable" else release >= "0.7.1" and find_spec("megatron")
    with pytest.raises(ConfigError, match=f"{kind}.*take optimizer out") if is_refused else nullcontext():
        resuming.check(config)
    config.actor_rollout_ref.actor.checkpoint.load_contents = ["model", "extra"]
    check_quietly(config)


def test_a_missing_part_is_refused_unless_the_job_does_not_load_it(saved, tiny_job):
    (saved / "actor/optim_world_size_1_rank_0.pt").unlink()

    with pytest.raises(ConfigError, match=r"lacks optim_world_size_1_rank_0.pt.*take optimizer out of"):
        resuming.check(tiny_job())
    check_quietly(tiny_job(f"{ACTOR}.checkpoint.load_contents=[model,extra]"))


@pytest.mark.parametrize("name", ["actor/model_world_size_1_rank_0.pt", "data.pt"])
def test_a_file_that_was_cut_short_is_named(name, saved, tiny_job):
    (saved / name).write_bytes((saved / name).read_bytes()[:200])

    with pytest.raises(ConfigError, match=re.escape(f"{name} is cut short")):
        resuming.check(tiny_job())


def test_a_checkpoint_that_cannot_be_found_is_named(saved, tiny_job):
    config, latest = tiny_job(), saved.with_name("latest_checkpointed_iteration.txt")
    latest.write_text("")
    with pytest.raises(ConfigError, match="holds ''"):
        resuming.check(config)
    latest.write_text("3")
    with pytest.raises(ConfigError, match=r"global_step_3, which is gone.*global_step_2. To resume from it, write 2"):
        resuming.check(config)

    config.trainer.resume_mode = "resume_path"
    for path, message in [(f"{saved}/", "must end in global_step_"), (f"{saved}0", "no such folder")]:
        config.trainer.resume_from_path = path
        with pytest.raises(ConfigError, match=message):
            resuming.check(config)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-8-sig"])
def test_a_tracker_file_that_verl_cannot_read_gets_the_cause(encoding, saved, tiny_job):
    saved.with_name("latest_checkpointed_iteration.txt").write_text("2\r\n", encoding)

    with pytest.raises(ConfigError, match=r"UTF-16 or with a byte order mark.*write 2 into"):
        resuming.check(tiny_job())


def test_no_job_starts_from_step_0_beside_a_whole_checkpoint_unless_told(saved, tiny_job):
    config = tiny_job()
    saved.with_name("latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(ConfigError, match=r"would start from step 0.*global_step_2"):
        resuming.check(config)
    check_quietly(tiny_job("trainer.resume_mode=disable"))

    # A first save that was cut off: while Megatron wrote in the background, within data.pt, and before it.
    (saved / "actor/dist_ckpt").mkdir()
    (saved / "actor/dist_ckpt/common.pt").touch()
    check_quietly(config)
    (saved / "actor/dist_ckpt/metadata.json").touch()
    with pytest.raises(ConfigError, match="would start from step 0"):
        resuming.check(config)
    (saved / "data.pt").write_bytes((saved / "data.pt").read_bytes()[:200])
    check_quietly(config)
    (saved / "data.pt").unlink()
    check_quietly(config)


def test_a_place_that_would_be_lost_is_refused(saved, tiny_job):
    with pytest.raises(ConfigError, match="does not say how its data was shuffled"):
        resuming.check(tiny_job("data.shuffle=true", "++data.seed=null"))
    check_quietly(tiny_job("data.shuffle=true", "++data.seed=1"))

    (saved / "data.pt").unlink()
    with pytest.raises(ConfigError, match=r"There is no .*data.pt.*touch .*global_step_2/restart_data"):
        resuming.check(tiny_job())
    (saved / "restart_data").touch()
    check_quietly(tiny_job())


def test_experts_in_the_other_transformers_layout_are_refused(saved, tiny_job):
    import torch
    import transformers

    is_five = transformers.__version__.startswith("5")
    model = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts": 2}
    (saved / "actor/huggingface").mkdir()
    (saved / "actor/huggingface/config.json").write_text(
        json.dumps({**model, "transformers_version": "4.57.6" if is_five else "5.10.4"})
    )
    weight = "mlp.experts.0.up_proj.weight" if is_five else "mlp.experts.gate_up_proj"
    torch.save({weight: None}, saved / "actor/model_world_size_1_rank_0.pt")

    with pytest.raises(ConfigError, match="lays this model's experts out differently"):
        resuming.check(tiny_job())
