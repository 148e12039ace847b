"""Runs a user's function away from the worker's event loop, so that one which hangs can be given up."""

from __future__ import annotations

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache

# An event loop that takes longer than this to answer is blocked.
_ANSWER_SECONDS = 1.0


async def run(call: Callable[[], object], seconds: float) -> Future[object] | None:
    """The outcome of `call`, which may return an awaitable. None if there is none after `seconds`."""
    outcome: Future[object] = Future()
    ended: Future[None] = Future()
    tasks: list[Future[None]] = []
    # Calls share one loop, since a connection or a semaphore belongs to the loop that first used it.
    loop = _shared_loop()

    async def wait_for(awaitable: Awaitable[object]) -> None:
        try:
            outcome.set_result(await awaitable)
        except BaseException as error:
            outcome.set_exception(error)

    def work() -> None:
        try:
            if inspect.isawaitable(result := call()):
                tasks.append(asyncio.run_coroutine_threadsafe(wait_for(result), loop))
            else:
                outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    outcome.add_done_callback(lambda _: ended.set_result(None))
    # A thread for each call: those of a pool would be used up by the calls that hang.
    (thread := threading.Thread(target=work, name="verl_compat tool", daemon=True)).start()
    try:
        if await _ends_within(ended, seconds):
            return outcome
    finally:
        if not outcome.done():
            _interrupt(thread)
            for task in tasks:
                task.cancel()
    # An `async` function that blocks would make every later call wait behind it.
    is_free = not tasks or await _ends_within(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop), _ANSWER_SECONDS)
    if not is_free and loop is _shared_loop():
        _shared_loop.cache_clear()
    return None


async def _ends_within(future: Future[None], seconds: float) -> bool:
    done, _ = await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)
    return bool(done)


def _interrupt(thread: threading.Thread) -> None:
    """An endless loop would slow the worker for the rest of the job. The thread raises at its next line of Python."""
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="verl_compat async tools", daemon=True).start()
    return loop
