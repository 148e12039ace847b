import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.adapter_paths import refuse_shared_gpus
from verl_compat_adapters.timeslice import TimesliceTrainer


@pytest.fixture
def trainer(group, monkeypatch):
    for variable, value in group.environment("a").items():
        monkeypatch.setenv(variable, value)
    trainer = TimesliceTrainer()
    trainer.config = OmegaConf.create({"actor_rollout_ref": {"rollout": {"name": "cpu"}}})
    trainer.mode = "colocated"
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


def test_a_job_whose_snapshots_would_fail_is_refused(trainer, monkeypatch):
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    monkeypatch.delenv("NCCL_NVLS_ENABLE", raising=False)
    trainer.config.actor_rollout_ref.rollout.name = "vllm"
    with pytest.raises(ConfigError, match="need NCCL_NVLS_ENABLE set to 0"):
        trainer.gpu_lock()


def test_a_rollout_on_its_own_gpus_must_be_pinned(trainer):
    trainer.mode, trainer.config.ray_pg_extra_resources = "separate", {"trainer_pool": {"trainer_node": 1}}
    with pytest.raises(ConfigError, match="ray_pg_extra_resources"):
        trainer.gpu_lock()
    trainer.config.ray_pg_extra_resources.rollout_pool = {"rollout_node": 1}
    trainer.gpu_lock()


def test_the_variables_refuse_a_trainer_with_no_lock(trainer, monkeypatch):
    with pytest.raises(ConfigError, match=r"TIMESLICE_ORCH_ADDR is set.*trainer_name=timeslice"):
        refuse_shared_gpus()
    monkeypatch.setenv("TIMESLICE_FULLY_ASYNC", "0")
    refuse_shared_gpus()


def test_only_an_explicit_switch_runs_unlocked(trainer, group, monkeypatch):
    monkeypatch.setenv("TIMESLICE_FULLY_ASYNC", "0")
    with pytest.warns(VerlCompatWarning, match="takes no lock"), trainer.gpu_lock():
        group.wait_until(lambda status: not status.holder)
