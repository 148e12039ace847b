import _thread
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode
from omegaconf import OmegaConf

from verl_compat import ConfigError, VerlCompatWarning
from verl_compat_adapters.timeslice import TimesliceTrainer
from verl_compat_adapters.timeslice.lock import SCHEMA, GroupLock, OrchestratorError
from verl_compat_adapters.timeslice.settings import Settings


def lock(orchestrator, job, group="gpus", **limits):
    return GroupLock(Settings(orchestrator.address, job, group), **{"patience": 20, "pause": 0.01, **limits})


def holder_in_turn(orchestrator, job, **limits):
    with lock(orchestrator, job, **limits).turn():
        return orchestrator.holder


def test_the_field_numbers_are_the_protocols():
    assert SCHEMA.message("AcquireRequest")(job_id="j", group_id="g").SerializeToString() == b"\x0a\x01j\x12\x01g"
    assert SCHEMA.message("YieldRequest")(job_id="j", group_id="g").SerializeToString() == b"\x0a\x01j\x12\x01g"
    assert SCHEMA.message("AcquireResponse").FromString(b"\x08\x01\x10\x05\x18\x01").success
    assert SCHEMA.message("GetGroupStatusResponse").FromString(b"\x0a\x05\x10\x04\x22\x01j").group.locking_job == "j"


def test_an_error_inside_a_turn_gives_the_lock_back(orchestrator):
    with pytest.raises(ZeroDivisionError), lock(orchestrator, "a").turn():
        raise ZeroDivisionError
    assert (orchestrator.holder, len(orchestrator.turns)) == (None, 1)


def test_a_job_cancelled_in_the_queue_takes_the_grant_and_gives_it_back(orchestrator):
    def cancel_then_let_go():
        orchestrator.wait_until(lambda: orchestrator.queue == ["b"])
        _thread.interrupt_main()
        time.sleep(0.5)
        lock(orchestrator, "a").release()

    orchestrator.holder, orchestrator.turns = "a", [["a", 0, None]]
    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(cancel_then_let_go)
        holder_in_turn(orchestrator, "b")
    assert (orchestrator.holder, orchestrator.queue, orchestrator.turns[-1][0]) == (None, [], "b")


def test_failed_calls_are_repeated(orchestrator):
    orchestrator.failures = {method: [StatusCode.UNAVAILABLE, StatusCode.INTERNAL] for method in ("Acquire", "Yield")}
    assert holder_in_turn(orchestrator, "a") == "a"
    assert orchestrator.holder is None


def test_a_lost_answer_to_yield_is_no_error_when_the_next_job_has_the_lock(orchestrator):
    with lock(orchestrator, "a").turn():
        orchestrator.queue.append("b")
        orchestrator.lose_yield_answers = 1
    assert orchestrator.holder == "b"


def test_a_lock_that_cannot_be_given_back_fails_the_job_and_the_command_frees_it(orchestrator):
    orchestrator.failures["Yield"] = [StatusCode.INTERNAL] * 1000
    with pytest.raises(OrchestratorError, match=r"python -m verl_compat_adapters\.timeslice"):
        holder_in_turn(orchestrator, "a", patience=0.05)
    assert orchestrator.holder == "a"
    orchestrator.failures["Yield"] = []
    for job, status, holder in [("b", 1, "a"), ("a", 0, None)]:
        command = [sys.executable, "-m", "verl_compat_adapters.timeslice"]
        assert subprocess.run(command, env=os.environ | orchestrator.environment(job)).returncode == status
        assert orchestrator.holder == holder


def test_a_wait_outlasts_deadlines_and_a_restart(orchestrator):
    with ThreadPoolExecutor() as pool:
        with lock(orchestrator, "a").turn():
            waiting = pool.submit(holder_in_turn, orchestrator, "b", attempt=0.2)
            orchestrator.wait_until(lambda: orchestrator.queue == ["b"])
            time.sleep(0.5)
            orchestrator.stop()
            orchestrator.start()
            orchestrator.wait_until(lambda: orchestrator.queue == ["b"])
        assert waiting.result() == "b"
    assert orchestrator.holder is None


def test_an_absent_orchestrator_and_an_unknown_group_are_named(orchestrator):
    with pytest.raises(ConfigError, match=r"'gpu', but .* only these groups: gpus"):
        holder_in_turn(orchestrator, "a", group="gpu")
    orchestrator.stop()
    with pytest.raises(OrchestratorError, match=f"{orchestrator.address}.*UNAVAILABLE"):
        holder_in_turn(orchestrator, "a", patience=0.05)


@pytest.fixture
def trainer(orchestrator, monkeypatch):
    for variable, value in orchestrator.environment("a").items():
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


def test_only_an_explicit_switch_runs_unlocked(trainer, orchestrator, monkeypatch):
    monkeypatch.setenv("TIMESLICE_FULLY_ASYNC", "0")
    with pytest.warns(VerlCompatWarning, match="takes no lock"), trainer.gpu_lock():
        assert orchestrator.holder is None
