"""What the orchestrator knows about a group, and what that means for one job."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

RELEASE_COMMAND = "python -m verl_compat_adapters.timeslice"
_LOCKED = 4


class State(IntEnum):
    """A job's state on one node. The node's agent keeps it until the agent restarts."""

    IDLE = 1  # its pods exist, and have not used a GPU
    RUNNING = 2
    TRANSITIONING = 3
    SAVED = 4
    FAULTED = 5  # a snapshot or restore failed, as it does when the processes are gone


ON_THE_GPUS = State.RUNNING, State.TRANSITIONING


@dataclass(frozen=True)
class Status:
    holder: str
    #: The last job to get the lock. The orchestrator restores it, and takes a snapshot of every other.
    active: str
    waiters: int
    #: When the holder's turn began. None while the GPUs change hands.
    locked_at: tuple[int, int] | None
    #: The states of the jobs that have labelled pods on the group's nodes.
    jobs: Mapping[str, set[int]]

    @classmethod
    def read(cls, answer: Any) -> Status:
        jobs: dict[str, set[int]] = {}
        for entry in answer.agent_job_states:
            if entry.job_state:
                jobs.setdefault(entry.job_id, set()).add(entry.job_state)
        group = answer.group
        since = group.state_timestamp.seconds, group.state_timestamp.nanos
        locked_at = since if group.group_state == _LOCKED else None
        return cls(group.locking_job, group.active_job, group.waiter_queue_depth, locked_at, jobs)

    def is_in(self, job: str, *states: State) -> bool:
        return not self.jobs.get(job, set()).isdisjoint(states)

    def others_in(self, job: str, *states: State) -> list[str]:
        return sorted(other for other in self.jobs if other != job and self.is_in(other, *states))

    def is_ready_for(self, job: str) -> bool:
        """The job holds the lock, has nothing left to restore, and has the GPUs to itself."""
        unready = self.is_in(job, State.SAVED, State.TRANSITIONING, State.FAULTED)
        return self.holder == job and not unready and not self.others_in(job, *ON_THE_GPUS, State.FAULTED)

    def stalls_restore_of(self, job: str) -> bool:
        """The orchestrator restores nothing while any other job has yet to use the GPUs."""
        waits = self.holder == job and self.is_in(job, State.SAVED) and not self.is_in(job, State.TRANSITIONING)
        return waits and bool(self.others_in(job, State.IDLE)) and not self.others_in(job, *ON_THE_GPUS)

    def is_later_turn_than(self, earlier: Status) -> bool:
        same_turn = None in (self.locked_at, earlier.locked_at) or self.locked_at == earlier.locked_at
        return self.holder != earlier.holder or not same_turn

    def explain_wait(self, job: str, group: str) -> str:
        if faulted := self.others_in(job, State.FAULTED):
            return f"the group is faulted, since job {faulted[0]!r} could not be saved or restored. {_gone(faulted[0])}"
        if not self.holder:
            return "the lock is free, and the orchestrator has not granted it yet"
        if self.holder != job:
            return (
                f"job {self.holder!r} holds the lock, and {self.waiters} more are in the queue. If that job was "
                f"killed, start it again or run: TIMESLICE_JOB_ID={shlex.quote(self.holder)} {RELEASE_COMMAND}"
            )
        if busy := self.others_in(job, *ON_THE_GPUS):
            return f"this job is next, once the snapshot of job {busy[0]!r} is taken"
        if not self.is_in(job, State.TRANSITIONING) and (idle := self.others_in(job, State.IDLE)):
            return f"this job is next, but only after job {idle[0]!r} has used the GPUs once. {_gone(idle[0])}"
        if self.is_in(job, State.SAVED, State.TRANSITIONING):
            return "this job is next, and its GPU memory is being restored"
        return (
            "this job is next, but the orchestrator does not hand over the GPUs. Check that the group's nodes have "
            f"the label group.timeslice.io/{group}=true, and that their snapshot agents run"
        )


def delete_pods_command(job: str) -> str:
    return f"kubectl delete pod -l {shlex.quote(f'timeslice.io/job-id={job}')}"


def _gone(job: str) -> str:
    return f"If that job has ended, run: {delete_pods_command(job)}"
