"""A client of the orchestrator's lock.

The lock has no lease, and a job that has asked for it cannot leave the queue. So whoever has asked must wait
for the grant and give it back, or the whole group stands still.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from verl_compat import ConfigError, VerlCompatError
from verl_compat._grpc_schema import Schema
from verl_compat_adapters.timeslice.settings import Settings

SCHEMA = Schema(Path(__file__).with_name("orchestrator.proto"))
SERVICE = "TimeSliceOrchestratorService"
RELEASE_COMMAND = "python -m verl_compat_adapters.timeslice"

_Code = grpc.StatusCode
_log = logging.getLogger(__name__)


class OrchestratorError(VerlCompatError, RuntimeError):
    """The orchestrator could not be reached, or refused."""


class GroupLock:
    """``patience`` is how long calls may keep failing, and ``attempt`` how long one may take, in seconds."""

    def __init__(self, settings: Settings, patience: float = 300, attempt: float = 60, pause: float = 1) -> None:
        self._settings = settings
        self._patience, self._attempt, self._pause = patience, attempt, pause
        # gRPC would back off for up to two minutes, and the others in the group wait all that time.
        channel = grpc.insecure_channel(settings.address, [("grpc.max_reconnect_backoff_ms", 1000)])
        self._stub = SCHEMA.stub(SERVICE, channel)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the lock, however long the queue is, and give it back on every way out."""
        try:
            self._insist("Acquire")
        except OrchestratorError:
            with suppress(grpc.RpcError):  # the grant may have come, and only its answer been lost
                self._call("Yield")
            raise
        except ConfigError:
            raise
        except BaseException:
            _log.warning("Waiting for the lock in order to give it back, since a job cannot leave the queue.")
            self._insist("Acquire")
            self.release()
            raise
        try:
            yield
        finally:
            self.release()

    def release(self) -> bool:
        """Give the lock back. False if another job holds it, as it may after an answer of ours was lost."""
        try:
            return self._insist("Yield")
        except KeyboardInterrupt:
            self._insist("Yield")
            raise

    def _insist(self, method: str) -> bool:
        """Repeat ``method``, which the protocol makes safe, until it succeeds or has failed for too long."""
        address, job, group = self._settings
        give_up_at = None
        while True:
            try:
                if self._call(method).success:
                    return True
                failure = "it answered without success"
            except grpc.RpcError as error:
                code, failure = error.code(), f"{error.code().name}: {error.details()}"
                if code == _Code.PERMISSION_DENIED and method == "Yield":
                    return False
                if code == _Code.NOT_FOUND and method == "Acquire":
                    raise ConfigError(f"TIMESLICE_GROUP is {group!r}, but {address} has {self._groups()}.") from None
                # A long wait is no failure while the orchestrator still answers.
                if code == _Code.DEADLINE_EXCEEDED and method == "Acquire" and self._report_holder():
                    give_up_at = None
                    continue
            give_up_at = give_up_at or time.monotonic() + self._patience
            if time.monotonic() >= give_up_at:
                raise OrchestratorError(
                    f"{method} for job {job!r} in group {group!r} at {address} failed for {self._patience:g} s "
                    f"({failure}). If the group is blocked, run `{RELEASE_COMMAND}` with this job's variables."
                )
            _log.warning("%s at %s failed, and will be tried again (%s)", method, address, failure)
            time.sleep(self._pause)

    def _call(self, method: str) -> Any:
        request = SCHEMA.message(f"{method}Request")(job_id=self._settings.job, group_id=self._settings.group)
        call = getattr(self._stub, method).future(request, timeout=self._attempt)
        try:
            while True:
                # In slices, since an interrupt from another thread does not end a blocking wait.
                with suppress(grpc.FutureTimeoutError):
                    return call.result(timeout=0.2)
        finally:
            call.cancel()

    def _report_holder(self) -> bool:
        try:
            request = SCHEMA.message("GetGroupStatusRequest")(group_id=self._settings.group)
            status = self._stub.GetGroupStatus(request, timeout=self._attempt).group
        except grpc.RpcError:
            return False
        _log.warning("Waiting for group %r: %r holds it.", self._settings.group, status.locking_job)
        return True

    def _groups(self) -> str:
        with suppress(grpc.RpcError):
            groups = self._stub.ListGroups(SCHEMA.message("ListGroupsRequest")(), timeout=self._attempt).group_ids
            return f"only these groups: {', '.join(groups)}" if groups else "no groups"
        return "no such group"
