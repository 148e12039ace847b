"""A gRPC call that Ctrl-C cannot harm.

An interrupt that lands inside gRPC's own code can leave the channel locked, and then no later call ends, not even
at its deadline. Interrupts reach only the main thread, so all of gRPC's code runs on another.
"""

from __future__ import annotations

import _thread
from collections.abc import Callable
from typing import Any

import grpc

_SLICE_SECONDS = 0.05


class Call:
    """``start`` returns gRPC's future of the call."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._is_cancelled = False
        self._answer: Any = None
        self._error: Exception | None = None
        self._is_done = False
        # A bare lock and thread, since Event and Thread are Python code that an interrupt can also break.
        self._running = _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._run, (start,))

    def result(self, timeout: float | None = None) -> Any:
        """Raises ``grpc.RpcError`` if the call failed, and ``grpc.FutureTimeoutError`` if it is still running."""
        while not self._is_done:
            # In slices, since an interrupt from another thread does not end a blocking wait.
            self._running.acquire(timeout=4 * _SLICE_SECONDS if timeout is None else timeout)
            if timeout is not None and not self._is_done:
                raise grpc.FutureTimeoutError
        if self._error is not None:
            raise self._error
        return self._answer

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self, start: Callable[[], Any]) -> None:
        try:
            future = start()
            while self._answer is None:
                try:
                    self._answer = future.result(timeout=_SLICE_SECONDS)
                except grpc.FutureTimeoutError:
                    if self._is_cancelled:
                        future.cancel()
        except Exception as error:
            self._error = error
        self._is_done = True
        self._running.release()
