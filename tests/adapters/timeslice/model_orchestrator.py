"""A server with the states and the faults of the real orchestrator. The same tests run against both."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from verl_compat_adapters.timeslice.client import SCHEMA, SERVICE
from verl_compat_adapters.timeslice.status import State

from .cluster import GROUP


class Stalled(Exception):
    """Ends a round early, which leaves the group's status as it was."""


class ModelOrchestrator:
    pause = 0.03

    def __init__(self, cluster):
        self.cluster = cluster
        self.address = "127.0.0.1:0"
        self.failures = {"Acquire": [], "Yield": []}  # status codes for the next calls
        self.lose_yield_answers = 0
        self._holder = ""
        self._lock = threading.Lock()
        self._due = threading.Event()
        cluster.on_change.append(self._due.set)

    def start(self):
        """A restart keeps the holder and nothing else, and knows no group for a while."""
        self._queue, self._active, self._loaded, self._states = [], self._holder, "", {}
        self._state, self._state_since, self._has_group = "GROUP_UNSPECIFIED", time.time_ns(), False
        self._server = grpc.server(ThreadPoolExecutor(16), handlers=[SCHEMA.handler(SERVICE, self)])
        self.address = f"127.0.0.1:{self._server.add_insecure_port(self.address)}"
        self._server.start()
        self._stopped = threading.Event()
        self._controller = threading.Thread(target=self._control, daemon=True)
        self._controller.start()

    def stop(self):
        self._stopped.set()
        self._due.set()
        self._server.stop(0).wait()
        self._controller.join()

    def Acquire(self, request, context):
        self._check("Acquire", request, context)
        job = request.job_id
        with self._lock:
            if job not in (self._holder, *self._queue):
                self._queue.append(job)  # for good, whatever becomes of this call
        self._due.set()
        while context.is_active():
            time.sleep(self.pause / 3)
            if State.FAULTED in self._states.values():
                context.abort(grpc.StatusCode.UNAVAILABLE, f"group {GROUP} is faulted")
            if self._holder == self._loaded == job:
                break
        return SCHEMA.message("AcquireResponse")(success=True, context_restored=True)

    def Yield(self, request, context):
        self._check("Yield", request, context)
        with self._lock:
            if self._holder not in ("", request.job_id):
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "another job holds the lock")
            self._holder = ""
        self._due.set()
        if self.lose_yield_answers:
            self.lose_yield_answers -= 1
            time.sleep(self.pause)
            context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")
        return SCHEMA.message("YieldResponse")(success=True)

    def ListGroups(self, request, context):
        return SCHEMA.message("ListGroupsResponse")(group_ids=[GROUP] * self._has_group)

    def GetGroupStatus(self, request, context):
        self._check("GetGroupStatus", request, context)
        seconds, nanos = divmod(self._state_since, 10**9)
        with self._lock:
            group = {
                "group_state": self._state,
                "state_timestamp": {"seconds": seconds, "nanos": nanos},
                "locking_job": self._holder,
                "active_job": self._active,
                "loaded_job": self._loaded,
                "waiter_queue_depth": len(self._queue),
            }
            jobs = [{"agent": "node", "job_id": job, "job_state": state} for job, state in self._states.items()]
        return SCHEMA.message("GetGroupStatusResponse")(group=group, agent_job_states=jobs)

    def _check(self, method, request, context):
        if request.group_id != GROUP or not self._has_group:
            context.abort(grpc.StatusCode.NOT_FOUND, f"group {request.group_id} not found")
        if self.failures.get(method):
            context.abort(self.failures[method].pop(0), "a passing fault")

    def _control(self):
        """A round follows each call and each change of pods. Only one that stalled is repeated."""
        self._stopped.wait(3 * self.pause)
        while not self._stopped.is_set():
            self._due.clear()
            try:
                self._reconcile()
            except Stalled:
                self._due.wait(10 * self.pause)
            else:
                self._due.wait()

    def _reconcile(self):
        self._observe()
        self._has_group = self.cluster.has_node or bool(self.cluster.pods)
        with self._lock:
            if not self._active:
                self._active = next((job for job, state in self._states.items() if state == State.RUNNING), "")
            if not self._holder and self._queue:
                self._holder = self._active = self._queue.pop(0)
            active = self._active
        if self._states.get(active) != State.RUNNING:
            self._clear_gpus_for(active)
        is_loaded = self._states.get(active) == State.RUNNING or (
            active not in self._states and State.RUNNING not in self._states.values()
        )
        with self._lock:
            self._loaded = active if is_loaded and self.cluster.has_node else ""
            if self._holder:
                state = "GROUP_LOCKED" if self._loaded else "GROUP_SWITCHING"
            else:
                state = "GROUP_IDLE_YIELDED" if active else "GROUP_IDLE"
            if state != self._state:
                self._state, self._state_since = state, time.time_ns()

    def _clear_gpus_for(self, active):
        if self._states.get(active) in (State.FAULTED, State.TRANSITIONING):
            raise Stalled
        others = [entry for entry in self._states.items() if entry[0] != active]
        for job, state in random.sample(others, len(others)):
            if state == State.RUNNING:
                self._swap(job, State.RUNNING, State.SAVED)
            elif state in (State.IDLE, State.TRANSITIONING):
                raise Stalled
        if self._states.get(active) == State.SAVED:
            self._swap(active, State.SAVED, State.RUNNING)

    def _swap(self, job, before, after):
        operation = self.cluster.swap(job, before, after)
        if operation is None or not operation.result():
            raise Stalled
        self._observe()

    def _observe(self):
        states = self.cluster.states() if self.cluster.has_node else {}
        self._states = {job: state for job, state in states.items() if job in self.cluster.pods}
