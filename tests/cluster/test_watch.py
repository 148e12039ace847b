"""The time that a save gets after a stop."""

import time

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError
from verl_compat.checkpoints import saving
from verl_compat.cluster import watch


def config_for(folder, **own):
    return OmegaConf.create({"trainer": {"default_local_dir": str(folder), "save_freq": -1}, "verl_compat": own})


@pytest.mark.parametrize(("setting", "ends"), [({}, False), ({"save_seconds": 600}, True)], ids=["default", "longer"])
def test_a_save_goes_on_for_as_long_as_the_config_allows(setting, ends, tmp_path, monkeypatch):
    watching, ended = watch.Watch(None), []

    def save_for_a_minute(_trainer, uninterrupted, _config):
        with uninterrupted():
            watching._due = time.monotonic() - 60
            watching._interrupt()
            ended.append(True)

    monkeypatch.setattr(saving, "guard", save_for_a_minute)
    with saving.save(config_for(tmp_path, **setting), watching) as guard, pytest.raises(KeyboardInterrupt):
        guard(None)

    assert bool(ended) == ends


@pytest.mark.parametrize("value", [-1, "soon", True, float("nan"), float("inf")])
def test_a_time_that_is_no_number_of_seconds_is_refused(value, tmp_path):
    with pytest.raises(ConfigError, match="Give a number of seconds"):
        watch.save_seconds(config_for(tmp_path, save_seconds=value))
