"""What the orchestrator finds around it: one GPU node, its pods, and its snapshot agent."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from verl_compat_adapters.timeslice.status import State

GROUP = "gpus"


class Cluster:
    """Like the real agent, it forgets no job, and faults one whose processes are gone at a snapshot or restore."""

    def __init__(self, swap_seconds):
        self.has_node = True
        self.pods = set()
        self.history = []  # (time, job, state), with no state once its pods are gone
        self.on_change = []
        self._states = {}
        self._is_alive = {}
        self._swap_seconds = swap_seconds
        self._swaps = ThreadPoolExecutor(1)
        self._lock = threading.RLock()

    def add_pods(self, job, is_alive=lambda: False):
        """``is_alive`` tells whether the job has processes on the GPUs."""
        with self._lock:
            self._is_alive[job] = is_alive
            if job not in self._states:
                self._enter(job, State.IDLE)
        self._set_pods(self.pods | {job})

    def delete_pods(self, job):
        self.kill(job)
        self.history.append((time.time(), job, None))
        self._set_pods(self.pods - {job})

    def kill(self, job):
        self._is_alive[job] = lambda: False

    def use_gpus(self, job):
        self._is_alive[job] = lambda: True
        self.states()
        assert self.had_gpus(job, time.time()), self.history

    def had_gpus(self, job, moment):
        """Whether the job's memory was not swapped out at that time, and no other job's was in."""
        then = {name: state for at, name, state in self.history if at <= moment}
        others = {state for name, state in then.items() if name != job}
        return then[job] in (State.IDLE, State.RUNNING) and not others & {State.RUNNING, State.TRANSITIONING}

    def states(self):
        with self._lock:
            for job, state in self._states.items():
                if state == State.IDLE and self._is_alive[job]():
                    self._enter(job, State.RUNNING)
            return dict(self._states)

    def swap(self, job, before, after):
        """A snapshot or a restore. Returns the future of its success, or None if the job's state forbids it."""

        def work():
            time.sleep(self._swap_seconds)
            is_alive = self._is_alive[job]()
            self._enter(job, after if is_alive else State.FAULTED)
            return is_alive

        with self._lock:
            if self._states.get(job) != before:
                return None
            self._enter(job, State.TRANSITIONING)
            return self._swaps.submit(work)

    def faults(self):
        return [job for _, job, state in self.history if state == State.FAULTED]

    def _enter(self, job, state):
        with self._lock:
            self._states[job] = state
            self.history.append((time.time(), job, state))

    def _set_pods(self, pods):
        self.pods = pods
        for callback in list(self.on_change):
            callback()
