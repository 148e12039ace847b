"""Lets threads and coroutines share one rollout."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial, wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_new_thread(call: Callable[[], Result]) -> Future[Result]:
    """A thread for each call: the loop's own few would cap the number of batches in flight."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    # A daemon, or Python would wait for the batch to end before it exits after Ctrl-C.
    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="verl_compat", daemon=True).start()
    return future


def blocking(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _loop_is_running():
            return _wait_for(partial(function, *args, **kwargs))
        return function(*args, **kwargs)

    return call


def _wait_for(call: Callable[[], Result]) -> Result:
    """From Python 3.11 `asyncio.run` turns Ctrl-C into a request to cancel its task, which a blocked task misses."""
    requests = getattr(asyncio.current_task(), "cancelling", lambda: 0)
    earlier = requests()
    future = in_new_thread(call)
    while not wait([future], timeout=0.2).done:
        if requests() > earlier:
            raise asyncio.CancelledError
    return future.result()


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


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
