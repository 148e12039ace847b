"""A local orchestrator with the real one's quirks: no lease, and no way out of the queue."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from verl_compat_adapters.timeslice.lock import SCHEMA, SERVICE


class Orchestrator:
    def __init__(self):
        self.holder, self.queue = None, []
        self.turns = []  # [job, granted at, yielded at]
        self.failures = {"Acquire": [], "Yield": []}  # status codes for the next calls
        self.lose_yield_answers = 0
        self.changed = threading.Condition()
        self.address = "127.0.0.1:0"

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(8), handlers=[SCHEMA.handler(SERVICE, self)])
        self.address = f"127.0.0.1:{self._server.add_insecure_port(self.address)}"
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()
        with self.changed:
            self.queue.clear()  # a restart keeps the holder and loses the queue

    def wait_until(self, condition):
        with self.changed:
            assert self.changed.wait_for(condition, timeout=120)

    def environment(self, job):
        return {"TIMESLICE_ORCH_ADDR": self.address, "TIMESLICE_JOB_ID": job, "TIMESLICE_GROUP": "gpus"}

    def Acquire(self, request, context):
        with self.changed:
            self._check("Acquire", request, context)
            if request.job_id not in (self.holder, *self.queue):
                self.queue.append(request.job_id)
            self._grant()
            while self.holder != request.job_id and context.is_active():
                self.changed.wait(0.02)
        return SCHEMA.message("AcquireResponse")(success=True)

    def Yield(self, request, context):
        with self.changed:
            self._check("Yield", request, context)
            if self.holder not in (None, request.job_id):
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "another job holds the lock")
            if self.holder:
                self.holder, self.turns[-1][2] = None, time.time()
            self._grant()
            if self.lose_yield_answers:
                self.lose_yield_answers -= 1
                context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")
        return SCHEMA.message("YieldResponse")(success=True)

    def ListGroups(self, request, context):
        return SCHEMA.message("ListGroupsResponse")(group_ids=["gpus"])

    def GetGroupStatus(self, request, context):
        return SCHEMA.message("GetGroupStatusResponse")(group={"locking_job": self.holder})

    def _check(self, method, request, context):
        if request.group_id != "gpus":
            context.abort(grpc.StatusCode.NOT_FOUND, "unknown group")
        if self.failures[method]:
            context.abort(self.failures[method].pop(0), "a job in the group is faulted")

    def _grant(self):
        if self.holder is None and self.queue:
            self.holder = self.queue.pop(0)
            self.turns.append([self.holder, time.time(), None])
        self.changed.notify_all()


@pytest.fixture
def orchestrator():
    server = Orchestrator()
    server.start()
    yield server
    server.stop()
