import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError, VerlCompatWarning
from verl_compat_adapters.timeslice import TimesliceTrainer


@pytest.fixture
def trainer(group, monkeypatch):
    for variable, value in group.environment("a").items():
        monkeypatch.setenv(variable, value)
    trainer = TimesliceTrainer()
    trainer.config = OmegaConf.create({"actor_rollout_ref": {"rollout": {"name": "cpu"}}})
    return trainer


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("TIMESLICE_JOB_ID", ""),
        ("TIMESLICE_GROUP", " "),
        ("TIMESLICE_ORCH_ADDR", "127.0.0.1"),
        ("TIMESLICE_ORCH_ADDR", "http://127.0.0.1:1"),
        ("TIMESLICE_FULLY_ASYNC", "ture"),
    ],
)
def test_incomplete_settings_are_an_error(trainer, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=variable):
        trainer.gpu_lock()


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("async_training.use_trainer_do_validate", True, "use_trainer_do_validate"),
        ("actor_rollout_ref.rollout.checkpoint_engine.backend", "nccl", "rebuild_group=true"),
    ],
)
def test_a_job_that_would_use_its_gpus_between_turns_is_refused(trainer, key, value, named):
    OmegaConf.update(trainer.config, key, value)
    with pytest.raises(ConfigError, match=named):
        trainer.gpu_lock()


def test_only_an_explicit_switch_runs_unlocked(trainer, group, monkeypatch):
    monkeypatch.setenv("TIMESLICE_FULLY_ASYNC", "0")
    with pytest.warns(VerlCompatWarning, match="takes no lock"), trainer.gpu_lock():
        group.wait_until(lambda status: not status.holder)
