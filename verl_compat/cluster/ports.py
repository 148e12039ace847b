"""Sockets: free ports, under each of the two contracts that verl has had, and who is at the other end."""

from __future__ import annotations

import os
import socket
import struct


def get_free_port(address: str, with_alive_sock: bool = False) -> tuple[int, socket.socket | None]:
    """A free port on ``address``. With ``with_alive_sock``, also the socket that holds it, for you to close."""
    holder = _bind(address, socket.SO_REUSEADDR)
    port = holder.getsockname()[1]
    if with_alive_sock:
        return port, holder
    holder.close()
    return port, None


def get_held_port(address: str) -> tuple[int, socket.socket]:
    """``get_free_port`` as it was up to 0.7.0: the socket stays open, and a server may bind beside it."""
    holder = _bind(address, socket.SO_REUSEADDR, socket.SO_REUSEPORT)
    return holder.getsockname()[1], holder


def is_same_user(connection: socket.socket) -> bool:
    """For a Unix socket in Linux's abstract namespace, which has no file whose mode could keep others out."""
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return user == os.geteuid()


def _bind(address: str, *options: int) -> socket.socket:
    holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        for option in options:
            holder.setsockopt(socket.SOL_SOCKET, option, 1)
        holder.bind((address, 0))
    except OSError:
        holder.close()
        raise
    return holder
