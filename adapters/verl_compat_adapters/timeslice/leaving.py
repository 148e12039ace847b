"""The end of a job, such that the group stays usable.

The orchestrator takes a job's snapshot only when another job gets the lock. If the processes are gone by then,
the snapshot fails and the whole group is faulted. So a job that ends waits for its snapshot. When no other job
wants the lock, it causes one with an empty turn, under an id that has no pods.
"""

from __future__ import annotations

import time
from contextlib import suppress

import grpc

from verl_compat_adapters.timeslice import deputy
from verl_compat_adapters.timeslice.client import Client, OrchestratorError, Patience
from verl_compat_adapters.timeslice.status import ON_THE_GPUS, State, Status

# No pod's label can hold a slash.
_SUFFIX = "/leaving"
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
            deputy.appoint(client.settings._replace(job=empty_turn))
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
