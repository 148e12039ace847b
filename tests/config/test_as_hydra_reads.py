"""Forms that Hydra and OmegaConf take: lists by item, sweeps, repeated keys, groups and shared sections."""

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError
from verl_compat.config import build, translate, translate_overrides

pytestmark = pytest.mark.usefixtures("quiet")
ACTOR = "actor_rollout_ref.actor"


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("+own.a=1 own.a=2", "+own.a=2"),
        ("++trainer.own=1 trainer.own=2 trainer.own=3", "++trainer.own=3"),
        ("+own.a=1 ~own.a", ""),
        ("data=math critic=small,large +trainer=[a,b]", "data=math critic=small,large +trainer=[a,b]"),
        (f"{ACTOR}.grad_clip=0.1,0.2", f"{ACTOR}.optim.clip_grad=0.1,0.2"),
    ],
)
def test_overrides(given, written):
    assert translate_overrides(given.split(), target="0.9.1").overrides == written.split()


def test_a_sweep_that_feeds_two_keys_is_still_one_sweep():
    written = translate_overrides(["critic.checkpoint.contents=[model],[extra]"], target="0.9.1").overrides
    assert written == [
        "critic.checkpoint.save_contents=[model],[extra]",
        "critic.checkpoint.load_contents='${critic.checkpoint.save_contents}'",
    ]


def test_a_key_can_move_into_a_section_that_refers_to_another():
    settings = {"fast": {"lr": 0.1}, "critic": {"optim": "${fast}", "grad_clip": 2.0}}
    result = OmegaConf.to_container(translate(OmegaConf.create(settings), target="0.8.0").config, resolve=True)
    assert result == {"fast": {"lr": 0.1}, "critic": {"optim": {"lr": 0.1, "clip_grad": 2.0}}}


def test_a_section_that_refers_to_another_stays_so_if_nothing_moves():
    settings = {"fast": {"lr": 0.1}, "critic": {"optim": "${fast}"}}
    assert translate(settings, target="0.8.0").config == settings


@pytest.mark.verl
class TestBuild:
    def test_changes_one_item_of_a_list(self):
        config = build({"data": {"val_files": ["a", "b"]}}, ["data.val_files.1=c", "trainer.logger.1=mlflow"]).config
        assert (config.data.val_files, config.trainer.logger) == (["a", "c"], ["console", "mlflow"])
        with pytest.raises(ConfigError, match="item 2 of a list that has 2"):
            build({"data": {"val_files": ["a", "b"]}}, ["data.val_files.2=c"])

    def test_names_the_key_that_a_misspelt_one_is_like(self):
        with pytest.raises(ConfigError, match=r"Did you mean trainer\.total_epochs"):
            build(None, ["trainer.total_epoch=3"], strict=True)
        assert build(None, ["+trainer.total_epoch=3"], strict=True).config.trainer.total_epoch == 3

    def test_an_empty_section_of_a_workers_config_keeps_the_defaults(self):
        flat = {"actor": {"_target_": "verl.workers.config.FSDPActorConfig", "optim": None}}
        assert build(flat).config.actor_rollout_ref.actor.optim.lr == 1e-6


def test_a_value_that_only_follows_another_setting_still_moves():
    roles = {"actor": {"use_torch_compile": False}, "ref": {"use_torch_compile": False}}
    moved = translate({"actor_rollout_ref": roles}, target="0.9.1").config["actor_rollout_ref"]
    assert moved["ref"] == {"fsdp_config": {"use_torch_compile": False}}
