"""A process beside each worker that unstages its buffers when the worker lets go of them, or dies.

verl never shuts an engine down, and Ray ends a worker without running its exit handlers.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from verl_compat._detached import start_detached

from .claims import ClaimFile
from .client import DriverClient
from .settings import Settings

_orders: int | None = None
_writing = threading.Lock()


def entrust(path: Path, settings: Settings, endpoint: str) -> None:
    """Has this process's janitor release the claims in a file, once the file is no longer locked."""
    global _orders
    line = json.dumps([str(path), asdict(settings), endpoint, settings.settle_seconds]).encode() + b"\n"
    with _writing:
        if _orders is not None:
            with suppress(BrokenPipeError):
                os.write(_orders, line)
                return
            os.close(_orders)
        theirs, _orders = os.pipe()
        try:
            start_detached(__name__, stdin=theirs)
            os.write(_orders, line)
        finally:
            os.close(theirs)


def _forget_in_child() -> None:
    global _orders, _writing
    if _orders is not None:
        os.close(_orders)
    _orders, _writing = None, threading.Lock()


def _clear_up(path: str, settings: dict[str, object], endpoint: str, settle_seconds: float) -> None:
    if claims := ClaimFile.take_over(Path(path), wait=True):
        if claims.in_transfer:
            # The protocol has no way to ask whether a transfer has ended.
            time.sleep(settle_seconds)
        driver = DriverClient(Settings(**settings), endpoint)  # type: ignore[arg-type]
        try:
            claims.release(driver.unstage)
        finally:
            driver.close()


os.register_at_fork(after_in_child=_forget_in_child)

if __name__ == "__main__":
    # The input ends with the worker, and this process with its last thread.
    for order in sys.stdin:
        threading.Thread(target=_clear_up, args=json.loads(order)).start()
