"""The Ray actors that a job cannot do without, by the class names that the releases give them."""

import re

_QUEUE = "TransferQueueController|SimpleStorageUnit"
_WORKERS = "WorkerDict|ActorRolloutRefWorker|CheckpointEngineWorker|AgentLoopWorker|Reward(Loop|Manager)Worker"
_SERVERS = "(vLLM|SGLang|TRTLLM)HttpServer|CpuServer|GlobalRequestLoadBalancer"

VITAL = re.compile(f"{_WORKERS}|{_SERVERS}|{_QUEUE}|Rollouter|^MessageQueue$")
#: TransferQueue ends its actors with `ray.kill` when the job is over.
CLOSED_BY_KILL = re.compile(_QUEUE)
