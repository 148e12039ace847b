"""Which trainer `run_ppo` starts under `verl-compat run`, and what it refuses. No job starts here."""

import pytest

import verl_compat
from verl_compat import ConfigError, aliases
from verl_compat.catalog.maths import SOURCE_VARIABLE
from verl_compat.installed.source import OWN_KEYS, RUN

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.6.0", "0.9.1")]


class OwnRunner:
    pass


@pytest.fixture
def started(shared_cluster, monkeypatch):
    """The mode of each call of `run`, or the task runner that verl would have started."""
    from verl_compat.launch import entry_points

    shared_cluster.stop()
    calls = []
    monkeypatch.setattr(entry_points, "run", lambda config, mode: calls.append(mode))
    monkeypatch.setattr(entry_points.launcher, "launch_own", lambda config, runner: calls.append(runner))
    monkeypatch.setenv(RUN, "1")
    monkeypatch.setenv(SOURCE_VARIABLE, "installed")
    aliases.install()
    yield calls
    aliases.uninstall()


def run_ppo(*arguments):
    from verl.trainer import main_ppo

    assert not main_ppo.run_ppo.__module__.startswith("verl.")
    main_ppo.run_ppo(*arguments)


def test_verl_runners_give_way_to_run_and_the_programs_own_stays(started, tiny_job):
    run_ppo(tiny_job())
    run_ppo(tiny_job(), OwnRunner)
    assert started == ["colocated", OwnRunner]
    if verl_compat.has("fully_async"):
        from verl.experimental.fully_async_policy.fully_async_main import FullyAsyncTaskRunner

        run_ppo(tiny_job(), FullyAsyncTaskRunner)
        assert started[-1] == "fully_async"


def test_a_patch_of_the_entry_point_keeps_verl_runner(started, tiny_job, monkeypatch):
    monkeypatch.setattr("verl.trainer.main_ppo.validate_config", lambda **_: None)
    run_ppo(tiny_job())
    assert len(started) == 1 and started != ["colocated"]


def test_a_key_that_a_runner_of_the_programs_own_would_ignore_is_refused(started, tiny_job):
    with pytest.raises(ConfigError, match=r"would ignore async_training\.trainer_name"):
        run_ppo(tiny_job("+async_training.trainer_name=timeslice"), OwnRunner)
    assert not started


@pytest.mark.parametrize("is_source", [False, True])
def test_other_maths_are_refused_only_for_the_order_of_shuffled_data(started, tiny_job, monkeypatch, is_source):
    other = "0.7.1" if verl_compat.detect().release < "0.7.0" else "0.6.1"
    monkeypatch.setenv(SOURCE_VARIABLE, other if is_source else "installed")
    like = [] if is_source else [f"+verl_compat.like={other}"]
    with pytest.raises(ConfigError, match=f"maths of {other}.*--like installed"):
        run_ppo(tiny_job(*like, "data.shuffle=True"), OwnRunner)
    assert not started
    run_ppo(tiny_job(*like), OwnRunner)
    assert started == [OwnRunner]


def test_a_dropped_setting_is_refused_unless_the_program_reads_it(started, tiny_job, monkeypatch):
    from omegaconf import OmegaConf

    key = "data.sampler.class_path" if verl_compat.has("llm_server") else "verl_compat.lkie"
    OmegaConf.update(config := tiny_job(), key, "a.py", force_add=True)
    with pytest.raises(ConfigError, match=key):
        run_ppo(config, OwnRunner)
    monkeypatch.setenv(OWN_KEYS, key)
    run_ppo(config, OwnRunner)
    assert started == [OwnRunner]
