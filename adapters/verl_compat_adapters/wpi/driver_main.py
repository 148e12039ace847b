"""Runs the embedded driver as a process."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from .driver_memory import choose_memory
from .settings import apply_logging_level, require_grpc


def serve(
    folder: Path, memory_kind: str, peers: Mapping[str, Path], port: int | None, report: Callable[[str], None]
) -> None:
    """Serves until SIGINT or SIGTERM, and reports one line once clients can connect."""
    require_grpc()
    from .driver import Driver

    apply_logging_level()
    stopped, memory = threading.Event(), choose_memory(memory_kind)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    with Driver(folder, memory, peers, port) as driver:
        tcp = "" if driver.port is None else f" and on 127.0.0.1:{driver.port}"
        report(f"Serving WPI buffers in {memory.name} memory in {driver.folder}{tcp}")
        # A signal that reaches one of gRPC's threads does not end an untimed wait.
        while not stopped.wait(0.2):
            pass
