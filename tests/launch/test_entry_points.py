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


@pytest.mark.parametrize(
    ("setting", "source", "cause"),
    [
        ("+async_training.trainer_name=timeslice", "installed", "would ignore async_training.trainer_name"),
        ("+verl_compat.like=0.7.1", "installed", "maths of 0.7.1.*--like installed"),
        ("trainer.nnodes=1", "0.7.1", "maths of 0.7.1.*--like installed"),
    ],
)
def test_what_cannot_reach_a_runner_of_the_programs_own_is_refused(
    started, tiny_job, monkeypatch, setting, source, cause
):
    monkeypatch.setenv(SOURCE_VARIABLE, source)
    with pytest.raises(ConfigError, match=cause):
        run_ppo(tiny_job(setting), OwnRunner)
    assert not started


def test_a_dropped_setting_is_refused_unless_the_program_reads_it(started, tiny_job, monkeypatch):
    from omegaconf import OmegaConf

    key = "data.sampler.class_path" if verl_compat.has("llm_server") else "verl_compat.lkie"
    OmegaConf.update(config := tiny_job(), key, "a.py", force_add=True)
    with pytest.raises(ConfigError, match=key):
        run_ppo(config, OwnRunner)
    monkeypatch.setenv(OWN_KEYS, key)
    run_ppo(config, OwnRunner)
    assert started == [OwnRunner]
