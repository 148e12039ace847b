"""A job's turns with the orchestrator's lock, which has no lease: whoever gets it must give it back."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from verl_compat_adapters.timeslice import deputy, journal, leaving
from verl_compat_adapters.timeslice.client import Client, OrchestratorError, Patience
from verl_compat_adapters.timeslice.settings import Settings
from verl_compat_adapters.timeslice.status import delete_pods_command
from verl_compat_adapters.timeslice.waiting import Wait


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
            journal.record(self._settings, "LEAVE", f"failed: {error} {advice}")
        else:
            journal.record(self._settings, "LEAVE", f"waited={_milliseconds_since(began)}")

    def _acquire(self) -> None:
        began, is_first_turn = time.monotonic(), self._acquired_at is None
        if is_first_turn:
            deputy.dismiss(self._settings)
        wait = Wait(self._client, self._patience, is_first_turn)
        try:
            time.sleep(max(0.0, self._free_until - began))
            wait.until_granted()
            self._acquired_at = time.monotonic()
            journal.record(self._settings, "ACQUIRE", f"waited={_milliseconds_since(began)}")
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
                deputy.appoint(self._settings)
                details = "may still be in the queue, so a background process will pass its turn on"
                journal.record(self._settings, "WITHDRAW", details)

    def _release(self) -> bool:
        began, patience = time.monotonic(), Patience(self._client, "Yield", self._patience)
        while True:
            with patience.trying():
                answer = self._client.give_back(self._settings.job)
                break
        # A job that waits outside the queue looks twice in this time.
        self._free_until = time.monotonic() + self._client.pause
        if self._acquired_at is not None:
            details = f"held={_milliseconds_since(self._acquired_at)} waited={_milliseconds_since(began)}"
            journal.record(self._settings, "RELEASE", details)
        return answer is not None


def _milliseconds_since(moment: float) -> str:
    return f"{(time.monotonic() - moment) * 1000:.0f}ms"
