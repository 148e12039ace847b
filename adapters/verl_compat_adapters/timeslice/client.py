"""Single calls to the orchestrator, and the rule for repeating those that fail."""

from __future__ import annotations

import _thread
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from verl_compat import ConfigError, VerlCompatError
from verl_compat._grpc_schema import Schema
from verl_compat_adapters.timeslice.settings import Settings
from verl_compat_adapters.timeslice.status import RELEASE_COMMAND, Status

SCHEMA = Schema(Path(__file__).with_name("orchestrator.proto"))
SERVICE = "TimeSliceOrchestratorService"

_SLICE_SECONDS = 0.05
# An orchestrator that has just started knows no group, until it has read the nodes' labels.
_PAUSES_FOR_A_NEW_GROUP = 15


class OrchestratorError(VerlCompatError, RuntimeError):
    """The orchestrator could not be reached, or refused."""


def log_event(settings: Settings, event: str, details: str) -> None:
    """In the form that the orchestrator's guide tells users to look for."""
    # Printed, since verl and the libraries that it loads decide what `logging` shows in a Ray worker.
    sys.stderr.write(f"[timeslice] job={settings.job} {event} group={settings.group} {details}\n")
    sys.stderr.flush()


class Client:
    """``attempt`` is how long one call may take, and ``pause`` the time before a repeat, in seconds."""

    def __init__(self, settings: Settings, attempt: float = 10, pause: float = 1) -> None:
        self.settings = settings
        self.pause = pause
        self.has_seen_group = False
        self._attempt = attempt
        # gRPC would back off for up to two minutes, and the others in the group wait all that time.
        channel = grpc.insecure_channel(settings.address, [("grpc.max_reconnect_backoff_ms", 1000)])
        self._stub = SCHEMA.stub(SERVICE, channel)

    def status(self) -> Status:
        status = Status.read(self._start("GetGroupStatus", group_id=self.settings.group).result())
        self.has_seen_group = True
        return status

    def ask(self, job: str) -> Call:
        """Joins the queue, which no call leaves. Returns the future of the grant."""
        return self._start("Acquire", job_id=job, group_id=self.settings.group)

    def give_back(self, job: str) -> bool:
        """False if another job holds the lock."""
        try:
            self._start("Yield", job_id=job, group_id=self.settings.group).result()
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                return False
            raise
        return True

    def describe_groups(self) -> str:
        with suppress(grpc.RpcError):
            groups = self._start("ListGroups").result().group_ids
            return f"only these groups: {', '.join(groups)}" if groups else "no groups"
        return "no such group"

    def _start(self, method: str, **fields: str) -> Call:
        request = SCHEMA.message(f"{method}Request")(**fields)
        return Call(partial(getattr(self._stub, method).future, request, timeout=self._attempt))


class Patience:
    """Lets calls fail for ``seconds`` on end, which rides out a restart of the orchestrator."""

    def __init__(self, client: Client, action: str, seconds: float) -> None:
        self._client, self._action, self._seconds = client, action, seconds
        self._failing_since: float | None = None
        self._last_failure = ""

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Swallows a failed call and pauses, or raises when they have failed for too long."""
        try:
            yield
        except grpc.RpcError as error:
            self._note(error)
            time.sleep(self._client.pause)

    def renew(self) -> None:
        self._failing_since, self._last_failure = None, ""

    def _note(self, error: grpc.RpcError) -> None:
        client, failure = self._client, f"{error.code().name}: {error.details()}"
        address, job, group = client.settings
        self._failing_since = self._failing_since or time.monotonic()
        failing_for = time.monotonic() - self._failing_since
        is_unknown = error.code() == grpc.StatusCode.NOT_FOUND and not client.has_seen_group
        if is_unknown and failure != self._last_failure:
            self._failing_since = time.monotonic()  # the orchestrator may have come up just now
        elif is_unknown and failing_for >= min(self._seconds, _PAUSES_FOR_A_NEW_GROUP * client.pause):
            raise ConfigError(
                f"TIMESLICE_GROUP is {group!r}, but {address} has {client.describe_groups()}. "
                f"A group is made by the node label group.timeslice.io/{group}=true."
            ) from None
        elif failing_for >= self._seconds:
            raise OrchestratorError(
                f"{self._action} for job {job!r} in group {group!r} at {address} failed for {self._seconds:g} s "
                f"({failure}). If the group is blocked, run `{RELEASE_COMMAND}` with this job's variables."
            ) from None
        if failure != self._last_failure:
            log_event(client.settings, "RETRY", f"{self._action} at {address} failed ({failure})")
        self._last_failure = failure


class Call:
    """A call on a thread of its own. ``start`` returns gRPC's future of it."""

    def __init__(self, start: Callable[[], grpc.Future[Message]]) -> None:
        self._is_cancelled = False
        self._answer: Message | None = None
        self._error: Exception | None = None
        self._is_done = False
        # A bare lock and thread, since Event and Thread are Python code that an interrupt can also break.
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._run, (start,))

    def result(self, timeout: float | None = None) -> Any:
        """Raises ``grpc.RpcError`` if the call failed, and ``grpc.FutureTimeoutError`` if it is still running."""
        while not self._is_done:
            # In slices, since an interrupt from another thread does not end a blocking wait.
            self._running.acquire(timeout=4 * _SLICE_SECONDS if timeout is None else timeout)
            if timeout is not None and not self._is_done:
                raise grpc.FutureTimeoutError
        if self._error is not None:
            raise self._error
        return self._answer

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self, start: Callable[[], grpc.Future[Message]]) -> None:
        try:
            future = start()
            while self._answer is None:
                try:
                    self._answer = future.result(timeout=_SLICE_SECONDS)
                except grpc.FutureTimeoutError:
                    if self._is_cancelled:
                        future.cancel()
        except Exception as error:
            self._error = error
        self._is_done = True
        self._running.release()
