"""Stands in the queue for a job that was stopped there, and gives the lock back when its turn comes."""

from __future__ import annotations

import hashlib
import select
import socket
import sys
import time
from collections.abc import Callable

from verl_compat._detached import start_detached
from verl_compat_adapters.timeslice.client import Client, Patience
from verl_compat_adapters.timeslice.settings import Settings

_PATIENCE = 300


def appoint(settings: Settings) -> None:
    start_detached(__name__, *settings)


def dismiss(settings: Settings) -> None:
    """For a job that starts again on this machine. The turn that its deputy waits for is now its own."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect_ex(_address(settings))


def pass_turn(client: Client, seconds: float, wait: Callable[[float], object] = time.sleep) -> None:
    """Returns when the job neither holds the lock nor can be in the queue, or when ``wait`` returns true."""
    patience, job = Patience(client, "Yield", seconds), client.settings.job
    holder, turns_left = "", None
    while True:
        with patience.trying():
            status = client.status()
            patience.renew()
            if wait(0):
                return
            if status.holder == job:
                client.give_back(job)
                return
            # The queue shows only its length. After that many turns, whoever was in it has had one.
            if turns_left is None:
                turns_left = status.waiters
            elif status.holder not in ("", holder):
                turns_left -= 1
            holder = status.holder or holder
            if not (status.waiters and turns_left):
                return
            wait(client.pause / 2)


def _address(settings: Settings) -> str:
    return f"\0verl-compat-timeslice-{hashlib.sha256(ascii(tuple(settings)).encode()).hexdigest()}"


def _serve(settings: Settings) -> None:
    with socket.socket(socket.AF_UNIX) as dismissal:
        dismissal.bind(_address(settings))
        dismissal.listen()
        pass_turn(Client(settings), _PATIENCE, lambda seconds: select.select([dismissal], [], [], seconds)[0])


if __name__ == "__main__":
    _serve(Settings(*sys.argv[1:]))
