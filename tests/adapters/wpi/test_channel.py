import asyncio
import os
import pickle
import socket
import struct
import zlib

import pytest

from verl_compat.errors import WeightSyncError
from verl_compat_adapters.wpi.channel import Channel, UnixStream


def frame(body):
    return struct.pack("!II", len(body), zlib.crc32(body)) + body


FIRST = frame(b'[7,1,{"kind":"ack"}]')


def receive(data, count=1):
    """What a channel of sync 7 makes of these bytes."""
    ours, theirs = socket.socketpair()

    async def read():
        with Channel(UnixStream(ours), "the peer", 7, 0.05) as channel:
            return [await channel.receive("ack", awaited="answer") for _ in range(count)]

    with theirs:
        theirs.sendall(data)
        return asyncio.run(read())


def test_merged_messages_are_told_apart():
    assert receive(FIRST + frame(b'[7,2,{"kind":"ack","n":1}]'), 2) == [{"kind": "ack"}, {"kind": "ack", "n": 1}]


def test_no_flipped_bit_goes_unnoticed():
    for bit in range(4 * 8, len(FIRST) * 8):
        data = bytearray(FIRST)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(WeightSyncError, match="garbled message came from the peer"):
            receive(data)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (frame(b'[6,1,{"kind":"ack"}]'), "number 1 of sync 6"),
        (FIRST + FIRST, "number 1 of sync 7, not 2"),
        (frame(b'[7,1,{"kind":"done"}]'), "'done' in place of ack"),
        (frame(pickle.dumps([7, 1, {"kind": "ack"}])), "not in this engine's format"),
        (frame(b"[7,1,[]]"), "not in this engine's format"),
        (b"\xff" * 8, "claims to be 4294967295 bytes long"),
        (FIRST[:-1], "Waited 0.05 s for the peer to answer"),
        (frame(b'[7,1,{"kind":"abort","reason":"No disk."}]'), "given up by the peer. No disk."),
    ],
)
def test_wrong_messages_are_errors(data, words):
    with pytest.raises(WeightSyncError, match=words):
        receive(data)


def test_a_message_larger_than_the_socket_arrives_or_times_out():
    async def scenario():
        left, right = (Channel(UnixStream(end), "the peer", 1, 20) for end in socket.socketpair())
        with left, right:
            _, message = await asyncio.gather(left.send("big", text="x" * 2**21), right.receive("big", awaited=""))
            assert message["text"] == "x" * 2**21
            left._timeout = 0.05
            with pytest.raises(WeightSyncError, match="it read nothing for"):
                await left.send("big", text="x" * 2**21)

    asyncio.run(scenario())


def test_a_socket_of_another_user_is_left_at_once(monkeypatch):
    address = f"verl-compat-test-{os.getpid()}"
    with UnixStream.listen(address) as listener:
        caller = UnixStream.dial(address)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        for meet in (lambda: UnixStream.accept(listener), lambda: UnixStream.dial(address)):
            with pytest.raises(PermissionError):
                meet()
        caller.close()
