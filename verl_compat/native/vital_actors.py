"""The Ray actors that a job cannot do without, by the class names that the releases give them."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verl_compat.cluster.health import Health

_QUEUE = "TransferQueueController|SimpleStorageUnit"
_WORKERS = "WorkerDict|ActorRolloutRefWorker|CheckpointEngineWorker|AgentLoopWorker|Reward(Loop|Manager)Worker"
_SERVERS = "(vLLM|SGLang|TRTLLM)HttpServer|CpuServer|GlobalRequestLoadBalancer"

VITAL = re.compile(f"{_WORKERS}|{_SERVERS}|{_QUEUE}|Rollouter|^MessageQueue$")
#: TransferQueue ends its actors with `ray.kill` when the job is over.
CLOSED_BY_KILL = re.compile(_QUEUE)


def health() -> Health:
    """Of the actors that this actor has started. A trainer in the driver answers for all that die from now on."""
    import ray

    from verl_compat.cluster.health import Health

    class DriversHealth(Health):
        def _ours(self, actors: list[dict[str, Any]]) -> list[dict[str, Any]]:
            return [actor for actor in actors if actor["ActorID"] not in dead]

    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        return Health(VITAL, CLOSED_BY_KILL)
    dead = ray._private.state.actors(actor_state_name="DEAD")
    return DriversHealth(VITAL, CLOSED_BY_KILL)
