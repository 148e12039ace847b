"""Coroutines for callers that block."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")


class BackgroundLoop:
    """An event loop on its own thread, so that it serves callers inside another loop as well."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self, awaitable: Awaitable[T]) -> T:
        async def outcome() -> tuple[T] | BaseException:
            try:
                return (await awaitable,)
            except BaseException as error:  # SystemExit would otherwise end the loop and hang the caller.
                return error

        future = asyncio.run_coroutine_threadsafe(outcome(), self._loop)
        try:
            # In slices, because an interrupt that another thread raises does not end a wait.
            while not wait([future], timeout=0.2).done:
                pass
        finally:
            future.cancel()
        result = future.result()
        if isinstance(result, BaseException):
            raise result
        return result[0]


def finish(awaitable: Awaitable[T]) -> T:
    """Its result, from a loop of its own. The caller may be inside another."""

    async def outcome() -> T:
        return await awaitable

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, outcome()).result()
