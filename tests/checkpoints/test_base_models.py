"""A job that starts from a model of transformers 5."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
from newer_model import THETA, as_version_5
from omegaconf import OmegaConf

from verl_compat import ConfigError
from verl_compat.checkpoints import base_models
from verl_compat.installed.packages import older_than

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.8.0", "0.9.1")]

KEYS = ["actor_rollout_ref.model.path", "critic.model.path"]


@pytest.mark.parametrize("key", KEYS)
def test_the_job_reads_the_models_own_settings_and_the_model_stays_as_it_is(key, tiny_job, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config, model = tiny_job("algorithm.adv_estimator=gae"), as_version_5(tmp_path / "model", tmp_path / "newer")
    OmegaConf.update(config, key, str(model))
    before = {file: file.read_bytes() for file in model.iterdir()}
    with pytest.raises(ConfigError, match='"rope_theta": 5') if older_than("transformers", 5) else nullcontext():
        base_models.refuse_misread(config)

    for _ in range(2):
        base_models.make_readable(config)

    base_models.refuse_misread(config)
    path = OmegaConf.select(config, key)
    assert AutoModelForCausalLM.from_pretrained(path).model.rotary_emb.inv_freq[2] == pytest.approx(THETA**-0.5)
    assert AutoTokenizer.from_pretrained(path).encode("hi")
    assert Path(path).name == "newer"
    assert {file: file.read_bytes() for file in model.iterdir()} == before


def test_a_model_that_is_read_rightly_is_left_alone(tiny_job):
    config = tiny_job()
    before = config.copy()
    base_models.make_readable(config)

    assert config == before


def test_settings_that_version_4_has_no_keys_for_are_refused(tiny_job, tmp_path):
    config, layers = tiny_job(), {"full_attention": {"rope_theta": 1.0}, "sliding_attention": {"rope_theta": 2.0}}
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "new", "rope_parameters": layers}))

    with pytest.raises(ConfigError, match="with transformers 5") if older_than("transformers", 5) else nullcontext():
        base_models.make_readable(config)
