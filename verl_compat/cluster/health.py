"""Asks Ray what has become of the actors that this actor has started, or that those have."""

from __future__ import annotations

import re
import time
from typing import Any

import ray
from ray._private import state

from verl_compat.cluster import placement
from verl_compat.errors import ConfigError, VerlCompatError

# Ray's reasons for an end that nobody has to be told about, or that follows from another.
_HARMLESS = ("OWNER_DIED", "OUT_OF_SCOPE", "REF_DELETED")
#: TransferQueue ends its actors with `ray.kill` when the job is over.
_QUEUE = "TransferQueueController|SimpleStorageUnit"
_WORKERS = "WorkerDict|ActorRolloutRefWorker|CheckpointEngineWorker|AgentLoopWorker|Reward(Loop|Manager)Worker"
_SERVERS = "(vLLM|SGLang|TRTLLM)HttpServer|CpuServer|GlobalRequestLoadBalancer"
#: The class names of the actors that the job cannot do without.
_VITAL = re.compile(f"{_WORKERS}|{_SERVERS}|{_QUEUE}|Rollouter|^MessageQueue$")

#: A row of Ray's table of actors.
Actor = dict[str, Any]


class ActorLost(VerlCompatError, ray.exceptions.ActorDiedError):
    """One of the job's actors has died. It is also the error that Ray raises for that."""

    def __init__(self, message: str) -> None:
        ray.exceptions.ActorDiedError.__init__(self)
        self.error_msg, self.args = message, (message,)

    def __str__(self) -> str:
        return self.error_msg

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args


class Health:
    """Of the actors that this actor has started. A trainer in the driver answers for all that die from now on."""

    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self._job, self._own_id = ray.JobID.from_hex(context.get_job_id()), context.get_actor_id()
        self._in_driver = context.worker.mode != ray.WORKER_MODE
        self._dead_before = set(state.actors(actor_state_name="DEAD") if self._in_driver else ())
        self._judged: set[str] = set()
        self._starved_since: float | None = None

    def death(self) -> ActorLost | None:
        """The error for the first vital actor that has died."""
        dead = state.actors(job_id=self._job, actor_state_name="DEAD")
        new = [actor for key, actor in dead.items() if key not in self._judged and self._matters(actor)]
        if new and (ours := self._ours(new)):
            first = min(ours, key=lambda actor: actor["EndTime"])
            cause = first["DeathCause"]
            reason = (cause.actor_died_error_context.error_message or cause.oom_context.error_message).strip()
            return ActorLost(
                f"The job cannot go on, since its {_name(first)} (pid {first['Pid']} on "
                f"{first['Address']['IPAddress']}) has died. Ray says: {reason}"
            )
        self._judged.update(dead)
        return None

    def starvation(self) -> ConfigError | None:
        """The error for actors that have long waited for a CPU, which Ray would let them do for ever."""
        waiting = [] if ray.available_resources().get("CPU", 0) >= 1 else self._waiting()
        if not waiting or placement.nodes_are_coming():
            self._starved_since = None
            return None
        self._starved_since = self._starved_since or time.monotonic()
        if time.monotonic() - self._starved_since < placement.PATIENCE_SECONDS:
            return None
        return ConfigError(
            f"All {ray.cluster_resources().get('CPU', 0):g} CPUs of the Ray cluster are taken, and the job still needs "
            f"some for {', '.join(sorted(set(waiting)))}. Start Ray with more (--num-cpus, or "
            "ray_kwargs.ray_init.num_cpus), or ask for fewer workers."
        )

    def _waiting(self) -> list[str]:
        pending = state.actors(job_id=self._job, actor_state_name="PENDING_CREATION").values()
        # An actor with a port has its process, and is only slow to build.
        unplaced = [actor for actor in pending if not actor["Address"]["Port"] and _VITAL.search(_name(actor))]
        names = [_name(actor) for actor in self._ours(unplaced)] if unplaced else []
        groups = [group for key, group in ray.util.placement_group_table().items() if key.endswith(self._job.hex())]
        return names + [group["name"] or "a placement group" for group in groups if group["state"] == "PENDING"]

    def _matters(self, actor: Actor) -> bool:
        cause = actor["DeathCause"]
        # The caller of an actor that could not be built gets the error itself, which says more.
        if cause.WhichOneof("context") not in ("actor_died_error_context", "oom_context"):
            return False
        context = cause.actor_died_error_context
        reason = context.Reason.Name(context.reason)
        if reason in _HARMLESS or actor["ActorID"] in placement.KILLED or not _VITAL.search(_name(actor)):
            return False
        return not (reason == "RAY_KILL" and re.search(_QUEUE, _name(actor)))

    def _ours(self, actors: list[Actor]) -> list[Actor]:
        """An earlier run, or a Rollout of the caller's, belongs to the same Ray job."""
        if self._in_driver:
            return [actor for actor in actors if actor["ActorID"] not in self._dead_before]
        everyone = state.actors(job_id=self._job)
        own = everyone[self._own_id]
        later = [actor for actor in everyone.values() if actor["StartTime"] >= own["StartTime"]]
        family = {_address(own["Address"])}
        while more := {_address(a["Address"]) for a in later if _address(a["OwnerAddress"]) in family} - family:
            family |= more
        # Ports are used again.
        current = [actor for actor in actors if not 0 < actor["EndTime"] < own["StartTime"]]
        return [actor for actor in current if _address(actor["OwnerAddress"]) in family]


def _name(actor: Actor) -> str:
    return actor["ActorClassName"].rpartition(".")[2]


def _address(address: dict[str, Any]) -> tuple[str, int]:
    return address["IPAddress"], address["Port"]
