"""Lets batches generate side by side, and a sync or a sleep happen with none in flight."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Gate:
    def __init__(self) -> None:
        self.in_flight = 0
        # Whoever waits to be alone holds this, so that a stream of new batches cannot starve it.
        self._entry = threading.Lock()
        self._left = threading.Condition()

    @contextmanager
    def shared(self, on_entry: Callable[[], None]) -> Iterator[None]:
        """`on_entry` runs while nobody else can enter."""
        with self._entry:
            on_entry()
            with self._left:
                self.in_flight += 1
        try:
            yield
        finally:
            with self._left:
                self.in_flight -= 1
                self._left.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entry:
            with self._left:
                self._left.wait_for(lambda: self.in_flight == 0)
            yield

    def __reduce__(self) -> tuple[type[Gate], tuple[()]]:
        return Gate, ()
