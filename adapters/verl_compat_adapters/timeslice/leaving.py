"""The end of a job, such that the group stays usable.

The orchestrator takes a job's snapshot only when another job gets the lock. If the processes are gone by then,
the snapshot fails and the whole group is faulted. So a job that ends waits for its snapshot. When no other job
wants the lock, it causes one with an empty turn, under an id that has no pods.

A job that is stopped in the queue stays there. This module then runs as a process, which passes the job's turn on.
"""

from __future__ import annotations

import hashlib
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import grpc

from verl_compat._detached import start_detached
from verl_compat.cluster.ports import is_same_user
from verl_compat_adapters.timeslice.client import Client, OrchestratorError, Patience
from verl_compat_adapters.timeslice.settings import Settings
from verl_compat_adapters.timeslice.status import ON_THE_GPUS, State, Status

# No pod's label can hold a slash.
_SUFFIX = "/leaving"
_PATIENCE = 300
_PAUSES_FOR_A_RESTART = 30


def empty_turn_of(job: str) -> str:
    return job + _SUFFIX


def is_empty_turn(holder: str) -> bool:
    """Such a holder uses no GPU, so anyone may end its turn."""
    return holder.endswith(_SUFFIX)


def wait_for_snapshot(client: Client, seconds: float) -> None:
    """Returns when the job's processes may end. The job must have given the lock back."""
    job = client.settings.job
    empty_turn, is_queued = empty_turn_of(job), False
    patience = Patience(client, "Leaving", min(seconds, _PAUSES_FOR_A_RESTART * client.pause))
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            with patience.trying():
                status = client.status()
                patience.renew()
                if status.holder == job or is_empty_turn(status.holder):
                    client.give_back(status.holder)
                    is_queued &= status.holder != empty_turn
                elif _is_off_the_gpus(status, job):
                    return
                elif not (status.holder or status.waiters or status.is_in(job, State.TRANSITIONING)):
                    is_queued = True
                    _ask_briefly(client, empty_turn)
                    continue
                time.sleep(client.pause / 2)
    finally:
        if is_queued:
            pass_turn_in_background(client.settings._replace(job=empty_turn))
    raise OrchestratorError(f"The orchestrator took no snapshot of job {job!r} within {seconds:g} s.")


def _is_off_the_gpus(status: Status, job: str) -> bool:
    if job not in status.jobs or status.is_in(job, State.FAULTED):
        return True
    # The states of the active job may be out of date, or about to change by a restore.
    return status.active != job and not status.is_in(job, *ON_THE_GPUS)


def _ask_briefly(client: Client, job: str) -> None:
    call = client.ask(job)
    try:
        with suppress(grpc.FutureTimeoutError):
            call.result(timeout=client.pause / 5)
    finally:
        call.cancel()


def pass_turn_in_background(settings: Settings) -> None:
    """Starts a process that outlives the job, and gives the lock back when the job's turn comes."""
    start_detached(__name__, *settings)


def keep_turn(settings: Settings) -> None:
    """For a job that starts again on this machine. The turn that the background process waits for is now its own."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect_ex(_address(settings))


def pass_turn(client: Client, seconds: float, wait: Callable[[float], object] = time.sleep) -> None:
    """Returns when the job neither holds the lock nor can be in the queue, or when ``wait`` returns true."""
    patience, job = Patience(client, "Yield", seconds), client.settings.job
    holder, turns_left = "", None
    while True:
        with patience.trying():
            status = client.status()
            patience.renew()
            if wait(0):
                return
            if status.holder == job:
                client.give_back(job)
                return
            # The queue shows only its length. After that many turns, whoever was in it has had one.
            if turns_left is None:
                turns_left = status.waiters
            elif status.holder not in ("", holder):
                turns_left -= 1
            holder = status.holder or holder
            if not (status.waiters and turns_left):
                return
            wait(client.pause / 2)


def _address(settings: Settings) -> str:
    return f"\0verl-compat-timeslice-{hashlib.sha256(ascii(tuple(settings)).encode()).hexdigest()}"


def _pass_turn_unless_restarted(settings: Settings) -> None:
    has_restarted = False

    def wait(seconds: float) -> bool:
        nonlocal has_restarted
        if not has_restarted and select.select([restart], [], [], seconds)[0]:
            with restart.accept()[0] as caller:
                has_restarted = is_same_user(caller)
        return has_restarted

    with socket.socket(socket.AF_UNIX) as restart:
        restart.bind(_address(settings))
        restart.listen()
        pass_turn(Client(settings), _PATIENCE, wait)


if __name__ == "__main__":
    _pass_turn_unless_restarted(Settings(*sys.argv[1:]))
