"""verl's methods start event loops, or return a coroutine or a result by who calls them.

On a thread with no running loop they simply block, on every release.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_new_thread(call: Callable[[], Result]) -> Future[Result]:
    """A thread for each call: the loop's own few would cap the number of batches in flight."""
    executor = ThreadPoolExecutor(1, thread_name_prefix="verl_compat")
    future = executor.submit(contextvars.copy_context().run, call)
    executor.shutdown(wait=False)
    return future


def blocking(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _loop_is_running():
            return in_new_thread(partial(function, *args, **kwargs)).result()
        return function(*args, **kwargs)

    return call


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
