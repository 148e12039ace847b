"""Lets SIGTERM end a process in good order, as Ctrl-C does."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
