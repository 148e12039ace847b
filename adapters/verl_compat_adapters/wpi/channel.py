"""Numbered, checksummed JSON messages between the sender and one reader. The weights do not pass here."""

from __future__ import annotations

import asyncio
import json
import socket
import struct
import time
import zlib
from collections import deque
from contextlib import suppress
from typing import Any, Protocol

from verl_compat import WeightSyncError
from verl_compat.cluster.ports import is_same_user

Message = dict[str, Any]

_HEADER = struct.Struct("!II")  # the body's length and its CRC-32
_MESSAGE_LIMIT = 64 << 20


class Stream(Protocol):
    """Bytes in both directions. Each method raises OSError when the other end is out of reach."""

    async def send(self, data: bytes, timeout: float) -> None: ...

    async def receive(self, timeout: float) -> bytes | None:
        """Some bytes; no bytes at the end of the stream; None after the timeout."""

    def close(self, last_words: bytes = b"") -> None: ...


class UnixStream:
    """A stream over a socket in Linux's abstract namespace, which leaves no file behind a killed process."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.setblocking(False)

    @staticmethod
    def listen(address: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        return listener

    @classmethod
    def dial(cls, address: str) -> UnixStream:
        stream = cls(socket.socket(socket.AF_UNIX))
        try:
            stream._socket.connect(f"\0{address}")
        except OSError:
            stream.close()
            raise
        return stream._of_this_user()

    @classmethod
    def accept(cls, listener: socket.socket) -> UnixStream:
        return cls(listener.accept()[0])._of_this_user()

    def _of_this_user(self) -> UnixStream:
        if not is_same_user(self._socket):
            self.close()
            raise PermissionError("another user is at the other end of the socket")
        return self

    async def send(self, data: bytes, timeout: float) -> None:
        with suppress(BlockingIOError):
            data = data[self._socket.send(data) :]
        if data:
            try:
                await asyncio.wait_for(asyncio.get_running_loop().sock_sendall(self._socket, data), timeout)
            except asyncio.TimeoutError:
                raise TimeoutError(f"it read nothing for {timeout:g} s") from None

    async def receive(self, timeout: float) -> bytes | None:
        with suppress(BlockingIOError):
            return self._socket.recv(1 << 16)
        await readable(self._socket, timeout)
        with suppress(BlockingIOError):
            return self._socket.recv(1 << 16)
        return None

    def hang_up(self, last_words: bytes = b"") -> None:
        """Ends every wait, at both ends. Closing would not, while a forked child has the descriptor."""
        with suppress(OSError):
            self._socket.send(last_words)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self, last_words: bytes = b"") -> None:
        self.hang_up(last_words)
        self._socket.close()


async def readable(connection: socket.socket, timeout: float) -> None:
    """Waits without reading, so that a timeout or a cancellation loses no bytes."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    descriptor, timer = connection.fileno(), loop.call_later(timeout, woken.set)
    loop.add_reader(descriptor, woken.set)
    try:
        await woken.wait()
    finally:
        timer.cancel()
        loop.remove_reader(descriptor)


class Channel:
    def __init__(self, stream: Stream, peer: str, sync: int, timeout: float) -> None:
        self.peer = peer
        self._stream = stream
        self._sync = sync
        self._timeout = timeout
        self._unparsed = bytearray()
        self._messages: deque[Message] = deque()
        self._sent = self._received = 0

    async def send(self, kind: str, **content: object) -> None:
        await self.send_encoded(encode(kind, **content))

    async def send_encoded(self, content: bytes) -> None:
        try:
            await self._stream.send(self._frame(content), self._timeout)
        except OSError as error:
            # A peer that left on purpose has said why, and that is the better error.
            while await self.poll():
                pass
            raise WeightSyncError(f"Lost contact with {self.peer}: {error}.") from None

    async def receive(self, *kinds: str, awaited: str) -> Message:
        deadline = time.monotonic() + self._timeout
        while not self._messages:
            if (left := deadline - time.monotonic()) <= 0:
                raise WeightSyncError(
                    f"Waited {self._timeout:g} s for {self.peer} to {awaited}. "
                    "If it is only slow, raise engine_kwargs.wpi.timeout."
                )
            await self.poll(left)
        message = self._messages.popleft()
        if message["kind"] not in kinds:
            raise self.garbled(f"{message['kind']!r} in place of {' or '.join(kinds)}")
        return message

    async def poll(self, timeout: float = 0) -> bool:
        """Takes in what has come, if anything has. Raises if the peer has failed or gone."""
        try:
            data = await self._stream.receive(timeout)
        except OSError as error:
            raise WeightSyncError(f"Lost contact with {self.peer}: {error}.") from None
        if data == b"":
            raise WeightSyncError(f"Lost contact with {self.peer}: it hung up, and may have been killed.")
        if data:
            self._unparsed += data
            self._parse()
        return data is not None

    def close(self) -> None:
        self._stream.close()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        """Hangs up, after telling the peer of any failure."""
        if failure is None:
            self.close()
            return
        if isinstance(failure, WeightSyncError):
            reason = str(failure)
        elif isinstance(failure, GeneratorExit):
            reason = "Its consumer stopped before the last tensor."
        else:
            reason = repr(failure)
        self._stream.close(self._frame(encode("abort", reason=reason[:2000])))

    def garbled(self, detail: str) -> WeightSyncError:
        return WeightSyncError(f"A garbled message came from {self.peer}: {detail}.")

    def _frame(self, content: bytes) -> bytes:
        self._sent += 1
        body = b"[%d,%d,%b]" % (self._sync, self._sent, content)
        return _HEADER.pack(len(body), zlib.crc32(body)) + body

    def _parse(self) -> None:
        while len(self._unparsed) >= _HEADER.size:
            length, crc = _HEADER.unpack_from(self._unparsed)
            if length > _MESSAGE_LIMIT:
                raise self.garbled(f"it claims to be {length} bytes long")
            if len(self._unparsed) < (end := _HEADER.size + length):
                return
            body = self._unparsed[_HEADER.size : end]
            del self._unparsed[:end]
            if zlib.crc32(body) != crc:
                raise self.garbled("its checksum is wrong")
            self._messages.append(self._decode(body))

    def _decode(self, body: bytearray) -> Message:
        try:
            sync, number, message = json.loads(body)
            kind = message["kind"]
        except (ValueError, TypeError, KeyError):
            raise self.garbled("it is not in this engine's format") from None
        self._received += 1
        if (sync, number) != (self._sync, self._received):
            raise self.garbled(f"it is number {number} of sync {sync}, not {self._received} of {self._sync}")
        if kind == "abort":
            raise WeightSyncError(f"Sync {sync} was given up by {self.peer}. {message.get('reason')}")
        return message


def encode(kind: str, **content: object) -> bytes:
    return json.dumps({"kind": kind, **content}, separators=(",", ":")).encode()
