"""The embedded driver's Unix sockets. Each connection has a thread, so a silent client blocks no other."""

from __future__ import annotations

import errno
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)

Handler = Callable[[socket.socket], None]

_REQUEST_TIMEOUT = 60.0


class Listeners:
    def __init__(self) -> None:
        self._listeners: dict[Path, socket.socket] = {}
        self._connections: set[socket.socket] = set()

    def __enter__(self) -> Listeners:
        return self

    def __exit__(self, *failure: object) -> None:
        for path in list(self._listeners):
            self.remove(path)
        for connection in list(self._connections):
            hang_up(connection)

    def add(self, path: Path, handler: Handler) -> None:
        if path.is_socket():  # left by a driver that was killed
            path.unlink()
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(str(path))
        except OSError:
            listener.close()
            raise
        listener.listen(socket.SOMAXCONN)
        self._listeners[path] = listener
        threading.Thread(target=self._accept, args=(listener, handler), daemon=True).start()

    def remove(self, path: Path) -> None:
        if listener := self._listeners.pop(path, None):
            path.unlink(missing_ok=True)
            hang_up(listener)

    def _accept(self, listener: socket.socket, handler: Handler) -> None:
        with listener, suppress(OSError):
            while True:
                connection, _ = listener.accept()
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=(connection, handler), daemon=True).start()

    def _serve(self, connection: socket.socket, handler: Handler) -> None:
        try:
            connection.settimeout(_REQUEST_TIMEOUT)
            handler(connection)
        except OSError as error:
            logger.debug("Dropped a client: %s", error)
        finally:
            self._connections.discard(connection)
            connection.close()


def remove_if_dead(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.setblocking(False)
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()


def hang_up(connection: socket.socket) -> None:
    """Ends the wait of the thread that owns the socket, which then closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
