"""How a job ends: SIGTERM, the clean-up, and the last lines of its log."""

from __future__ import annotations

import logging
import queue
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from verl_compat.cluster import shipping

#: The longest wait for a node that does not answer.
PATIENCE_SECONDS = 10

logger = logging.getLogger(__name__)


def restore_sigterm() -> None:
    """On connecting, Ray puts its crash handler in front of Python's, and that aborts the process 3 s later."""
    if threading.current_thread() is threading.main_thread() and callable(handler := signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """SIGTERM raises SystemExit in here, unless the program has a handler of its own."""
    restore_sigterm()
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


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

    mark, deadline = uuid.uuid4().hex, time.monotonic() + PATIENCE_SECONDS
    arrived: queue.SimpleQueue[None] = queue.SimpleQueue()

    def take_marks(batch: dict[str, list[str]]) -> None:
        while mark in batch["lines"]:
            batch["lines"].remove(mark)
            arrived.put(None)

    class LogMarker:
        def write(self) -> None:
            print(mark, flush=True)

    writers = shipping.start_on_every_node(LogMarker)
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


def clean_up() -> ExitStack:
    """Add to it what the job starts. Closing it ends those, and then waits for the last lines of the job's log."""
    cleanup = ExitStack()
    cleanup.callback(flush)
    return cleanup
