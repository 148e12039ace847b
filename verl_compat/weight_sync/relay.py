"""The actor through which the object-store engine passes references. It needs neither torch nor verl."""

import asyncio
from collections.abc import Callable

from verl_compat.errors import WeightSyncError

# How many buckets the sender may be ahead of the slowest reader.
WINDOW = 2


class Relay:
    def __init__(self) -> None:
        self._changed = asyncio.Condition()
        self._transfer = ""
        self._unread: list[list[list[object]]] = []

    async def open(self, transfer: str, readers: int) -> None:
        """Begin a transfer, and drop whatever a failed one left."""
        async with self._changed:
            self._transfer, self._unread = transfer, [[] for _ in range(readers)]
            self._changed.notify_all()

    async def put(self, transfer: str, bucket: list[object]) -> None:
        """An empty bucket ends the transfer, and returns when every reader has come that far."""
        async with self._changed:
            self._require(transfer)
            for queue in self._unread:
                queue.append(bucket)
            self._changed.notify_all()
            limit = WINDOW if bucket else 1
            await self._until(transfer, lambda: all(len(queue) < limit for queue in self._unread))

    async def get(self, transfer: str, reader: int) -> list[object]:
        async with self._changed:
            await self._until(transfer, lambda: bool(self._unread[reader]))
            self._changed.notify_all()
            return self._unread[reader].pop(0)

    async def _until(self, transfer: str, ready: Callable[[], bool]) -> None:
        await self._changed.wait_for(lambda: transfer != self._transfer or ready())
        self._require(transfer)

    def _require(self, transfer: str) -> None:
        if transfer != self._transfer:
            raise WeightSyncError("A newer weight sync has taken this one's place.")
