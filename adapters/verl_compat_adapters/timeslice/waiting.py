"""One wait for the lock.

A job cannot leave the orchestrator's queue, and one that is stopped there blocks the group when its turn comes.
So a job waits outside while it is the only one that waits, and joins the queue once that could cost it a turn.
"""

from __future__ import annotations

import time
from typing import Any

import grpc

from verl_compat_adapters.timeslice import journal
from verl_compat_adapters.timeslice.client import Client, OrchestratorError, Patience
from verl_compat_adapters.timeslice.leaving import is_empty_turn
from verl_compat_adapters.timeslice.status import State, Status, delete_pods_command

# In pauses, which last a second unless a test shortens them.
_FIRST_REPORT, _NEXT_REPORT, _STEP_ASIDE = 10, 60, 5


class Wait:
    def __init__(self, client: Client, patience: float, is_first_turn: bool) -> None:
        #: Whether the job may be in the queue, or hold the lock.
        self.has_asked = False
        self._client, self._job = client, client.settings.job
        self._patience = Patience(client, "Acquire", patience)
        self._is_first_turn = is_first_turn
        self._began = time.monotonic()
        self._report_at = self._began + _FIRST_REPORT * client.pause
        self._first_seen: Status | None = None
        self._stalled_since: float | None = None
        self._call: Any = None
        self._is_granted = False

    def until_granted(self) -> None:
        try:
            while True:
                with self._patience.trying():
                    if self._advance(self._client.status()):
                        return
        finally:
            self._hang_up()

    def _advance(self, status: Status) -> bool:
        job = self._job
        self.has_asked |= status.holder == job
        self._refuse_lost_context(status)
        # The grant alone is no proof: after failed rounds the orchestrator goes by an older turn's state.
        # And it never grants a job whose pods have yet to use the GPUs, though it clears the GPUs for one.
        if status.is_ready_for(job) and (self._is_granted or status.is_in(job, State.IDLE)):
            return True
        self._is_granted = False
        self._report(status)
        if is_empty_turn(status.holder):
            self._client.give_back(status.holder)
        if self._has_stalled(status):
            self._step_aside()
        elif not status.others_in(job, State.FAULTED) and self._must_ask(status):
            self._listen_for_grant()
            return False
        self._hang_up()
        self._patience.renew()
        time.sleep(self._client.pause / 2)
        return False

    def _must_ask(self, status: Status) -> bool:
        if self.has_asked or not status.holder or status.waiters:
            return True
        if is_empty_turn(status.holder):
            return False
        overtaken = self._first_seen is not None and status.is_later_turn_than(self._first_seen)
        self._first_seen = status
        return overtaken

    def _listen_for_grant(self) -> None:
        """Asks again after each deadline, since a restart of the orchestrator loses its queue."""
        self.has_asked = True
        call, self._call = self._call or self._client.ask(self._job), None
        try:
            self._is_granted = call.result(timeout=self._client.pause / 2).success
        except grpc.FutureTimeoutError:
            self._call = call
            return
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
        finally:
            if self._call is None:
                call.cancel()
        self._patience.renew()

    def _hang_up(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            call.cancel()

    def _has_stalled(self, status: Status) -> bool:
        stalls = status.stalls_restore_of(self._job)
        self._stalled_since = (self._stalled_since or time.monotonic()) if stalls else None
        return time.monotonic() - (self._stalled_since or time.monotonic()) > _STEP_ASIDE * self._client.pause

    def _step_aside(self) -> None:
        """Lets the job that stalls this one have its first turn."""
        self._hang_up()
        self._client.give_back(self._job)
        self.has_asked, self._stalled_since, self._first_seen = False, None, None
        time.sleep(self._client.pause)

    def _refuse_lost_context(self, status: Status) -> None:
        job = self._job
        if status.is_in(job, State.FAULTED):
            raise OrchestratorError(
                f"The GPU memory of job {job!r} could not be saved or restored, which blocks the group: see the "
                f"snapshot agent's log. Run `{delete_pods_command(job)}`, and start again with a new job id."
            )
        if self._is_first_turn and status.is_in(job, State.SAVED):
            raise OrchestratorError(
                f"The snapshot agents hold GPU memory of an earlier run of job {job!r}, and would fault the group "
                "by restoring it. Give this run a new id, in TIMESLICE_JOB_ID and in its pods' timeslice.io/job-id."
            )

    def _report(self, status: Status) -> None:
        settings, now = self._client.settings, time.monotonic()
        if now >= self._report_at:
            self._report_at = now + _NEXT_REPORT * self._client.pause
            reason = status.explain_wait(settings.job, settings.group)
            journal.record(settings, "WAITING", f"for {now - self._began:.0f} s: {reason}")
