"""The configs of real Trinity-RFT releases, and our own in their shape, through `build`."""

import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError, detect
from verl_compat.config import build, refuse_losses
from verl_compat_adapters.trinity import veRLConfig
from verl_compat_adapters.trinity.patches import WRITTEN_FOR, for_installed_verl

pytestmark = [pytest.mark.verl, pytest.mark.usefixtures("quiet")]

EXPORTS = Path(__file__).parents[2] / ".cache" / "trinity"
ROLLOUT = ["actor_rollout_ref.rollout.name=vllm"]


@pytest.mark.parametrize("trinity", ["0.2.0", "0.4.1", "0.5.2", "0.6.0"])
def test_trinitys_own_config_builds_and_instantiates(trinity, instantiate_sections):
    path = EXPORTS / f"{trinity}.json"
    if not path.exists():
        pytest.skip("needs Trinity's config, which `nox -s trinity` exports")
    config = build(json.loads(path.read_bytes()), ROLLOUT, strict=False).config
    sections = instantiate_sections(config)
    assert (sections["actor"].grad_clip, sections["actor"].optim.clip_grad) == (0.3, 0.3)
    assert (sections["actor"].ppo_mini_batch_size, sections["rollout"].n) == (8, 4)
    assert config.actor_rollout_ref.model.path == "model"
    if trinity != "0.6.0":
        assert config.synchronizer.sync_interval == config.trainer.sync_freq == 1


@pytest.mark.sampled("0.8.0", "0.9.0", "0.9.1")
def test_trinity_gets_its_own_shape_back_and_verl_takes_it(capsys):
    from verl.utils.config import omega_conf_to_dataclass

    if detect().release < WRITTEN_FOR or not (EXPORTS / "0.6.0.json").exists():
        pytest.skip("needs verl 0.8.0 or later, and Trinity's config, which `nox -s trinity` exports")
    given = OmegaConf.create(json.loads((EXPORTS / "0.6.0.json").read_bytes()))
    config = for_installed_verl(given)
    assert set(config) == set(given)
    for section in map(omega_conf_to_dataclass, (config.actor, config.critic)):
        assert (section.optim.clip_grad, section.profiler.tool_config, section.ppo_mini_batch_size) == (0.3, {}, 8)
    assert "clipped at trainer.grad_clip=0.3" in capsys.readouterr().err
    given.actor.freeze_vision_tower = True
    with pytest.raises(ConfigError, match="freeze_vision_tower"):
        for_installed_verl(given)


def test_the_adapters_tree_builds_without_loss(instantiate_sections):
    tree = veRLConfig(buffer={"batch_size": 8})
    tree.custom_reward_function.path = "reward.py"
    tree.actor_rollout_ref.actor.optim.warmup_style = "cosine"
    tree.critic.model.fsdp_config.min_num_params = 5
    config = tree.to_verl(ROLLOUT, strict=True).config
    refuse_losses(config)
    sections = instantiate_sections(config)
    assert list(sections["actor"].checkpoint.save_contents) == ["model", "hf_model", "optimizer", "extra"]
    assert config.actor_rollout_ref.actor.optim.lr_scheduler_type == "cosine"
    assert (config.critic.get("fsdp") or config.critic.model.fsdp_config).wrap_policy.min_num_params == 5
    assert config.get("reward", config).custom_reward_function.path == "reward.py"
    assert (config.buffer.batch_size, config.actor_rollout_ref.explorer_name) == (8, "explorer")
