import subprocess
import sys

import pytest

from verl_compat import testing
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.testing import engines

on_verl = [pytest.mark.verl, pytest.mark.sampled("0.6.1", "0.9.1")]


class TestChoices:
    pytestmark = on_verl

    @pytest.mark.parametrize("choice", [{"rollout": "sglang"}, {"strategy": "FSDP2"}])
    def test_an_unknown_one_lists_the_known(self, tmp_path, choice):
        with pytest.raises(ConfigError, match="Choose one of"):
            testing.tiny_job(tmp_path, **choice)

    @pytest.mark.parametrize("name,engine", [("rollout", "vllm"), ("strategy", "megatron")])
    def test_a_missing_engine_gives_the_install_line(self, tmp_path, monkeypatch, name, engine):
        monkeypatch.setitem(engines.MODULES, engine, ("no_such_module",))
        with pytest.raises(UnavailableError, match=r"pip install --no-deps -r \S+engines\S+\.txt"):
            testing.tiny_job(tmp_path, **{name: engine})

    def test_a_model_of_ones_own(self, tmp_path):
        own = testing.tiny_job(tmp_path / "a b").actor_rollout_ref.model.path
        config = testing.tiny_job(tmp_path / "second", model=own)
        assert config.actor_rollout_ref.model.path == config.critic.model.path == own
        for wrong, cause in ((tmp_path, "no config.json"), (tmp_path / "absent", "is no folder")):
            with pytest.raises(ConfigError, match=cause):
                testing.tiny_job(tmp_path, model=wrong)


@pytest.mark.verl
@pytest.mark.engines
def test_vllm_outside_a_cluster_never_hears_of_our_platform(shared_cluster):
    shared_cluster.stop()
    script = (
        "import verl_compat.testing, vllm.platforms, vllm.plugins;"
        "print(vllm.plugins.load_plugins_by_group('vllm.platform_plugins'), type(vllm.platforms.current_platform))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "{} <class 'vllm.platforms." in printed
