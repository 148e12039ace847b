"""A job's turns with the orchestrator's lock, which has no lease: whoever gets it must give it back."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from verl_compat_adapters.timeslice import leaving
from verl_compat_adapters.timeslice.client import Call, Client, OrchestratorError, Patience, log_event
from verl_compat_adapters.timeslice.settings import Settings
from verl_compat_adapters.timeslice.status import State, Status, delete_pods_command

# In pauses, which last a second unless a test shortens them.
_FIRST_REPORT, _NEXT_REPORT, _STEP_ASIDE = 10, 60, 5


class GroupLock:
    """``patience`` is how long calls may keep failing, and ``attempt`` how long one may take, in seconds."""

    def __init__(self, settings: Settings, patience: float = 300, attempt: float = 10, pause: float = 1) -> None:
        self._settings = settings
        self._patience = patience
        self._client = Client(settings, attempt, pause)
        self._acquired_at: float | None = None
        self._free_until = 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the lock, however long the queue is, and give it back on every way out."""
        self._acquire()
        try:
            yield
        finally:
            self.release()

    def release(self) -> bool:
        """Give the lock back. False if another job holds it, as it may after an answer of ours was lost."""
        try:
            return self._release()
        except KeyboardInterrupt:
            self._release()
            raise

    def leave(self) -> None:
        """Call this after the last turn, while the job's workers are still alive."""
        if self._acquired_at is None:
            return
        began = time.monotonic()
        try:
            leaving.wait_for_snapshot(self._client, self._patience)
        except OrchestratorError as error:
            advice = f"The group may be faulted until you run: {delete_pods_command(self._settings.job)}"
            log_event(self._settings, "LEAVE", f"failed: {error} {advice}")
        else:
            log_event(self._settings, "LEAVE", f"waited={_milliseconds_since(began)}")

    def _acquire(self) -> None:
        began, is_first_turn = time.monotonic(), self._acquired_at is None
        if is_first_turn:
            leaving.keep_turn(self._settings)
        wait = _Wait(self._client, self._patience, is_first_turn)
        try:
            time.sleep(max(0.0, self._free_until - began))
            wait.until_granted()
            self._acquired_at = time.monotonic()
            log_event(self._settings, "ACQUIRE", f"waited={_milliseconds_since(began)}")
        except BaseException:
            if wait.has_asked:
                self._withdraw()
            raise

    def _withdraw(self) -> None:
        """Does not wait: the user may have pressed Ctrl-C."""
        job, is_out = self._settings.job, False
        try:
            with suppress(grpc.RpcError):
                if self._client.status().holder == job:
                    self._client.give_back(job)
                    is_out = True
        finally:
            if not is_out:
                leaving.pass_turn_in_background(self._settings)
                details = "may still be in the queue, so a background process will pass its turn on"
                log_event(self._settings, "WITHDRAW", details)

    def _release(self) -> bool:
        began, patience = time.monotonic(), Patience(self._client, "Yield", self._patience)
        while True:
            with patience.trying():
                was_ours = self._client.give_back(self._settings.job)
                break
        # A job that waits outside the queue looks twice in this time.
        self._free_until = time.monotonic() + self._client.pause
        if self._acquired_at is not None:
            details = f"held={_milliseconds_since(self._acquired_at)} waited={_milliseconds_since(began)}"
            log_event(self._settings, "RELEASE", details)
        return was_ours


class _Wait:
    """One wait for the lock.

    A job cannot leave the orchestrator's queue, and one that is stopped there blocks the group when its turn comes.
    So a job waits outside while it is the only one that waits, and joins the queue once that could cost it a turn.
    """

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
        self._call: Call | None = None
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
        self._refuse_unusable_snapshot(status)
        # The grant alone is no proof: after failed rounds the orchestrator goes by an older turn's state.
        # And it never grants a job whose pods have yet to use the GPUs, though it clears the GPUs for one.
        if status.is_ready_for(job) and (self._is_granted or status.is_in(job, State.IDLE)):
            return True
        was_granted, self._is_granted = self._is_granted, False
        self._report(status)
        if leaving.is_empty_turn(status.holder):
            self._client.give_back(status.holder)
        if self._has_stalled(status):
            self._step_aside()
        # A grant that came too early would come again at once, so a pause follows it.
        elif not (was_granted or status.others_in(job, State.FAULTED)) and self._must_ask(status):
            self._listen_for_grant()
            return False
        self._hang_up()
        self._patience.renew()
        time.sleep(self._client.pause / 2)
        return False

    def _must_ask(self, status: Status) -> bool:
        if self.has_asked or not status.holder or status.waiters:
            return True
        if leaving.is_empty_turn(status.holder):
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

    def _refuse_unusable_snapshot(self, status: Status) -> None:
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
            log_event(settings, "WAITING", f"for {now - self._began:.0f} s: {reason}")


def _milliseconds_since(moment: float) -> str:
    return f"{(time.monotonic() - moment) * 1000:.0f}ms"
