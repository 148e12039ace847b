"""Passes the messages of readers on other Ray nodes on to the sender's socket, so that no port is opened."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable
from functools import cache
from typing import TypeVar

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .channel import UnixStream

T = TypeVar("T")

# Added to a call's own timeout, for the trip through Ray.
_TRAVEL_SECONDS = 10.0


class Relay:
    """A Ray actor on the sender's node. It holds one connection for each reader that is elsewhere."""

    def __init__(self) -> None:
        self._streams: dict[str, tuple[UnixStream, asyncio.Lock]] = {}

    async def dial(self, key: str, address: str) -> None:
        self._streams[key] = UnixStream.dial(address), asyncio.Lock()

    async def send(self, key: str, data: bytes, timeout: float) -> None:
        stream, in_use = self._streams[key]
        async with in_use:
            await stream.send(data, timeout)

    async def receive(self, key: str, timeout: float) -> bytes | None:
        stream, in_use = self._streams[key]
        async with in_use:
            return await stream.receive(timeout)

    async def close(self, key: str, last_words: bytes) -> None:
        stream, in_use = self._streams.pop(key)
        stream.hang_up(last_words)
        async with in_use:  # a cancelled reader's call may still be waiting on the socket
            stream.close()


def relay_on(node: str) -> ActorHandle:
    """The node's relay, started on first use. It lives as long as this process stays connected to Ray."""
    return _start_relay(node, ray.get_runtime_context().get_job_id())


@cache
def _start_relay(node: str, job: str) -> ActorHandle:
    placement = NodeAffinitySchedulingStrategy(node, soft=False)
    options = {"num_cpus": 0, "max_restarts": -1, "max_concurrency": 100_000, "scheduling_strategy": placement}
    return ray.remote(Relay).options(**options).remote()


class RelayedStream:
    def __init__(self, relay: ActorHandle) -> None:
        self._relay = relay
        self._key = secrets.token_hex(8)

    @classmethod
    async def dial(cls, relay: ActorHandle, address: str, timeout: float) -> RelayedStream:
        stream = cls(relay)
        await _answer(relay.dial.remote(stream._key, address), timeout)
        return stream

    async def send(self, data: bytes, timeout: float) -> None:
        await _answer(self._relay.send.remote(self._key, data, timeout), timeout + _TRAVEL_SECONDS)

    async def receive(self, timeout: float) -> bytes | None:
        return await _answer(self._relay.receive.remote(self._key, timeout), timeout + _TRAVEL_SECONDS)

    def close(self, last_words: bytes = b"") -> None:
        self._relay.close.remote(self._key, last_words)


async def _answer(call: Awaitable[T], timeout: float) -> T:
    try:
        return await asyncio.wait_for(call, timeout)
    except asyncio.TimeoutError:
        raise TimeoutError(f"the relay on its node was silent for {timeout:g} s") from None
    except ray.exceptions.RayError as error:
        raise ConnectionError(f"the relay on its node failed with {getattr(error, 'cause', error)!r}") from None
