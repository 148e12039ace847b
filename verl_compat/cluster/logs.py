"""Brings the workers' last lines to the driver's console. Ray forwards them late, and not after its shutdown."""

from __future__ import annotations

import logging
import queue
import time
import uuid
from typing import Any

#: The longest wait for a node that does not answer.
PATIENCE_SECONDS = 10

logger = logging.getLogger(__name__)


def flush() -> None:
    """Returns when all that the job has printed so far is shown. It does nothing outside a driver."""
    import ray

    try:
        from ray._private.ray_logging import global_worker_stdstream_dispatcher as console

        if ray.is_initialized() and console.handlers:
            _await_marks(console)
    except Exception:
        logger.debug("The workers' last lines may be missing.", exc_info=True)


def _await_marks(console: Any) -> None:
    """Each node reads its log files in turn. Between two marks in one file, it has read all the others."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    mark, deadline = uuid.uuid4().hex, time.monotonic() + PATIENCE_SECONDS
    arrived: queue.SimpleQueue[None] = queue.SimpleQueue()

    def take_marks(batch: dict[str, Any]) -> None:
        while mark in batch["lines"]:
            batch["lines"].remove(mark)
            arrived.put(None)

    @ray.remote(num_cpus=0)
    class LogMarker:
        def write(self) -> None:
            print(mark, flush=True)

    marker: Any = LogMarker
    nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"]]
    writers = [marker.options(scheduling_strategy=node).remote() for node in nodes]
    # Before Ray's own handler, which would print the marks.
    console.handlers = [(mark, take_marks), *console.handlers]
    try:
        for _ in range(2):
            for writer in writers:
                writer.write.remote()
            for _ in writers:
                arrived.get(timeout=max(deadline - time.monotonic(), 0))
    finally:
        for writer in writers:
            ray.kill(writer)
        console.remove_handler(mark)
