"""Jobs take turns, end, and are stopped. ``use_gpus`` fails unless the job has the GPUs to itself."""

import _thread
import io
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from grpc import RpcError, StatusCode

from verl_compat import ConfigError
from verl_compat_adapters.timeslice import client as client_module, leaving, lock as lock_module
from verl_compat_adapters.timeslice.client import OrchestratorError
from verl_compat_adapters.timeslice.settings import Settings
from verl_compat_adapters.timeslice.status import State


def background(function, *arguments):
    """A daemon thread, so that a failing test does not hang the suite."""
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return lambda: future.result(timeout=120)


def train(group, lock, turns=1, order=None):
    job = lock._settings.job
    for _ in range(turns):
        with lock.turn():
            group.cluster.use_gpus(job)
            if order is not None:
                order.append(job)
                time.sleep(2 * group.pause)
                group.cluster.use_gpus(job)


def train_to_the_end(group, lock, *arguments):
    train(group, lock, *arguments)
    lock.leave()
    group.cluster.kill(lock._settings.job)


def killed_in_its_turn(group, lock):
    lock._acquire()
    group.cluster.use_gpus(lock._settings.job)
    group.cluster.kill(lock._settings.job)


class Log(io.StringIO):
    def wait_for(self, words):
        deadline = time.monotonic() + 60
        while words not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.01)


@pytest.fixture
def log(monkeypatch):
    """Not capsys, which loses what another thread writes while it is read."""
    monkeypatch.setattr(client_module, "sys", SimpleNamespace(stderr=Log()))
    return client_module.sys.stderr


def press_ctrl_c(after):
    background(lambda: (after(), _thread.interrupt_main()))


def command(group, job, *options):
    words = [sys.executable, "-m", "verl_compat_adapters.timeslice", *options]
    return subprocess.run(words, env=os.environ | group.environment(job), capture_output=True, text=True, timeout=120)


def assert_usable(group):
    group.wait_until(lambda status: not status.holder and not status.waiters)
    assert not group.cluster.faults()


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_jobs_whose_pods_exist_beforehand_take_turns_and_end(group, names):
    order = []
    for finished in [background(train_to_the_end, group, lock, 3, order) for lock in group.jobs(*names)]:
        finished()
    assert sorted(order) == sorted(names * 3)
    assert len(set(order[:3])) > 1, "a job that asks again at once must not starve the others"
    assert_usable(group)


def test_a_job_that_ends_alone_leaves_the_group_usable(group):
    train_to_the_end(group, *group.jobs("a"))
    train(group, *group.jobs("b"))
    assert_usable(group)


def test_a_late_third_job_does_not_stall_the_others(group):
    a, b, c = group.jobs("a", "b", "c")
    train(group, a)
    train(group, b)
    again = background(train, group, a)
    group.wait_until(lambda status: status.stalls_restore_of("a"))
    background(train, group, c)()
    again()
    assert_usable(group)


def test_a_job_joins_the_queue_once_another_is_in_it(group, log):
    (b,), other = group.jobs("b"), group.client()
    first = other.ask("x")
    group.wait_until(lambda status: status.holder == "x")
    waiting = background(train, group, b)
    log.wait_for("job 'x' holds the lock, and 0 more")
    behind = other.ask("y")
    group.wait_until(lambda status: status.waiters == 2)
    other.give_back("x")
    group.wait_until(lambda status: status.holder == "y")
    other.give_back("y")
    waiting()
    first.cancel(), behind.cancel()


def test_each_turn_is_logged_with_its_wait(group, log):
    train_to_the_end(group, *group.jobs("a"))
    lines = [
        re.sub(r"\d+ms", "N", line) for line in log.getvalue().splitlines() if not re.search("WAITING|RETRY", line)
    ]
    assert lines == [
        "[timeslice] job=a ACQUIRE group=gpus waited=N",
        "[timeslice] job=a RELEASE group=gpus held=N waited=N",
        "[timeslice] job=a LEAVE group=gpus waited=N",
    ]


def test_an_error_inside_a_turn_gives_the_lock_back(group):
    with pytest.raises(ZeroDivisionError), group.lock("a").turn():
        raise ZeroDivisionError
    assert not group.client().status().holder


def test_ctrl_c_ends_a_wait_and_the_holder_trains_on(group, log):
    a, b = group.jobs("a", "b")
    train(group, b)
    with a.turn():
        group.cluster.use_gpus("a")
        press_ctrl_c(after=lambda: log.wait_for("job 'a' holds the lock"))
        with pytest.raises(KeyboardInterrupt):
            train(group, b)
        b.leave()
        group.cluster.kill("b")
    train_to_the_end(group, a, 2)
    assert_usable(group)


def test_no_call_runs_where_ctrl_c_can_land(group):
    """An interrupt inside gRPC's code can lock the channel for good."""
    (a,), files = group.jobs("a"), set()
    sys.setprofile(lambda frame, *_: files.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        train_to_the_end(group, a)
    finally:
        sys.setprofile(None)
    assert any(file.endswith("timeslice/lock.py") for file, _ in files)
    # A finished call may be collected on any thread, and an error's status is only read.
    harmless = {"__del__", "code", "details"}
    assert {name for file, name in files if file.endswith("grpc/_channel.py")} <= harmless


def queue_y_behind_x(group):
    """Returns the client that asked, and y's open call."""
    other = group.client()
    group.wait_until(lambda status: not status.holder)
    assert other.ask("x").result().success
    call = other.ask("y")
    group.wait_until(lambda status: status.waiters == 1)
    return other, call


def stop_in_the_queue(group):
    """Leaves x holding the lock, with y and then the stopped b in the queue."""
    other, behind = queue_y_behind_x(group)
    press_ctrl_c(after=lambda: group.wait_until(lambda status: status.waiters == 2))
    with pytest.raises(KeyboardInterrupt):
        train(group, group.lock("b"))
    other.give_back("x")
    assert behind.result().success
    return other


def test_a_job_that_is_stopped_in_the_queue_passes_its_turn_on(group):
    stop_in_the_queue(group).give_back("y")
    assert_usable(group)


def test_a_job_that_starts_again_keeps_its_place_in_the_queue(group):
    other, address = stop_in_the_queue(group), leaving._address(group.settings("b")).replace("\0", "@")

    def passes_turn_on(_):
        with open("/proc/net/unix") as sockets:
            return address in sockets.read()

    group.wait_until(passes_turn_on)
    again = group.lock("b")
    acquired = background(again._acquire)
    group.wait_until(lambda status: not passes_turn_on(status))
    other.give_back("y")
    acquired()
    assert again.release()


def test_the_command_waits_for_the_turn_of_a_job_that_was_killed_in_the_queue(group, monkeypatch):
    monkeypatch.setattr(leaving, "pass_turn_in_background", lambda settings: None)
    other = stop_in_the_queue(group)
    finished = background(command, group, "b", "--wait")
    other.give_back("y")
    assert finished().returncode == 0
    assert_usable(group)


def test_nobody_waits_for_ever_for_a_job_that_is_not_in_a_busy_queue(group):
    other, looked = group.client(), threading.Event()
    group.wait_until(lambda status: not status.holder)
    assert other.ask("x").result().success
    calls = [other.ask("y")]
    group.wait_until(lambda status: status.waiters == 1)
    finished = background(leaving.pass_turn, group.client(), 60, lambda seconds: (looked.set(), time.sleep(seconds))[1])
    assert looked.wait(60)
    calls.append(other.ask("z"))
    group.wait_until(lambda status: status.waiters == 2)
    other.give_back("x")
    finished()
    assert other.status().waiters == 1


def test_a_killed_holder_that_starts_again_recovers_its_lock(group):
    a, b = group.jobs("a", "b")
    killed_in_its_turn(group, a)
    waiting = background(train, group, b)
    train_to_the_end(group, group.lock("a"))
    waiting()
    assert_usable(group)


def test_the_command_frees_a_killed_holders_lock_and_the_other_job_outlasts_the_fault(group, log):
    a, b = group.jobs("a", "b")
    killed_in_its_turn(group, a)
    waiting = background(train, group, b)
    log.wait_for("TIMESLICE_JOB_ID=a python -m verl_compat_adapters.timeslice")
    assert command(group, "b").returncode == 1
    freed = command(group, "a")
    assert (freed.returncode, "kubectl delete pod -l timeslice.io/job-id=a" in freed.stdout) == (0, True)
    group.wait_until(lambda status: status.is_in("a", State.FAULTED))
    assert "job 'a' could not be saved" in group.client().status().explain_wait("b", "gpus")
    with pytest.raises(OrchestratorError, match="start again with a new job id"):
        train(group, group.lock("a"))
    group.cluster.delete_pods("a")
    waiting()


def test_an_id_whose_snapshot_has_no_processes_is_refused(group):
    train_to_the_end(group, *group.jobs("a"))
    with pytest.raises(OrchestratorError, match="Give this run a new id"):
        train(group, group.lock("a"))
    assert_usable(group)


def test_an_empty_turn_that_a_kill_left_behind_blocks_nobody(group):
    group.wait_until(lambda status: not status.holder)
    assert group.client().ask("a/leaving").result().success
    train(group, *group.jobs("b"))
    assert_usable(group)


def test_a_holder_and_a_waiter_ride_out_a_restart(group, log):
    a, b = group.jobs("a", "b")
    with a.turn():
        group.cluster.use_gpus("a")
        waiting = background(train, group, b)
        group.orchestrator.stop()
        log.wait_for("Acquire at")
        restarted = background(lambda: (log.wait_for("Yield at"), group.orchestrator.start()))
    restarted()
    waiting()
    train(group, a)
    assert_usable(group)


def test_a_queued_job_asks_again_after_a_restart(group):
    _other, lost = queue_y_behind_x(group)
    waiting = background(train, group, *group.jobs("b"))
    group.wait_until(lambda status: status.waiters == 2)
    group.orchestrator.stop()
    group.orchestrator.start()
    group.wait_until(lambda status: (status.holder, status.waiters) == ("x", 1))
    group.client().give_back("x")
    waiting()
    with pytest.raises(RpcError, match="UNAVAILABLE"):
        lost.result()


def test_a_group_without_a_labelled_node_is_named_as_the_cause(group, log):
    group.orchestrator.stop()
    group.cluster.has_node = False
    group.orchestrator.start()
    press_ctrl_c(after=lambda: log.wait_for("WAITING"))
    with pytest.raises(KeyboardInterrupt):
        train(group, *group.jobs("a"))
    assert "group.timeslice.io/gpus=true" in log.getvalue() and "holds the lock" not in log.getvalue()
    assert not group.client().status().holder


def test_an_absent_orchestrator_and_an_unknown_group_are_named(group):
    with pytest.raises(ConfigError, match=r"'gpu', but .* only these groups: gpus"):
        train(group, group.lock("a", group="gpu"))
    group.orchestrator.stop()
    with pytest.raises(OrchestratorError, match=f"{group.orchestrator.address}.*UNAVAILABLE"):
        train(group, group.lock("a", patience=0.05))


def test_failed_calls_are_repeated(model_group):
    codes = [StatusCode.UNAVAILABLE, StatusCode.INTERNAL, StatusCode.NOT_FOUND]
    model_group.orchestrator.failures = {"Acquire": list(codes), "Yield": list(codes)}
    train(model_group, *model_group.jobs("a"))
    assert model_group.orchestrator.failures == {"Acquire": [], "Yield": []}
    assert_usable(model_group)


def test_a_lost_answer_to_yield_is_no_error_when_the_next_job_has_the_lock(model_group):
    with model_group.lock("a").turn():
        behind = model_group.client().ask("b")
        model_group.wait_until(lambda status: status.waiters)
        model_group.orchestrator.lose_yield_answers = 1
    assert behind.result().success


def test_a_lock_that_cannot_be_given_back_fails_the_job(model_group):
    (a,), model_group.orchestrator.failures["Yield"] = model_group.jobs("a"), [StatusCode.INTERNAL] * 1000
    a._patience = 0.1
    with pytest.raises(OrchestratorError, match=r"python -m verl_compat_adapters\.timeslice"):
        train(model_group, a)
    assert model_group.client().status().holder == "a"


def test_a_grant_that_the_status_contradicts_is_not_asked_for_again_at_once(model_group, monkeypatch):
    """After failed rounds the orchestrator grants by an older turn's state."""
    lock, asked, pauses = model_group.lock("a"), [], []
    ask, status, sleep = lock._client.ask, lock._client.status, time.sleep

    def not_ready():
        return replace(status(), jobs={"b": {State.RUNNING}}) if len(asked) < 5 else status()

    monkeypatch.setattr(lock._client, "ask", lambda job: asked.append(sum(pauses)) or ask(job))
    monkeypatch.setattr(lock._client, "status", not_ready)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: pauses.append(seconds) or sleep(seconds))
    monkeypatch.setattr(lock_module, "time", clock)
    with lock.turn():
        assert all(later - earlier > model_group.pause / 4 for earlier, later in pairwise(asked))


def test_only_its_own_user_can_call_off_a_background_process(monkeypatch):
    settings, answers, user = Settings("127.0.0.1:1", f"job-{os.getpid()}", "gpus"), [], os.geteuid()

    def call_twice(client, seconds, wait):
        for listener in (user + 1, user):
            leaving.keep_turn(settings)
            monkeypatch.setattr(os, "geteuid", lambda listener=listener: listener)
            answers.append(bool(wait(1)))
        answers.append(bool(wait(0)))

    monkeypatch.setattr(leaving, "Client", lambda settings: None)
    monkeypatch.setattr(leaving, "pass_turn", call_twice)
    leaving._pass_turn_unless_restarted(settings)
    assert answers == [False, True, True]
