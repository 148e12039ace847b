"""The names of buffers and sockets, on which a WPI driver and its clients agree."""

from __future__ import annotations

import os
import re
from pathlib import Path

GRPC_SOCKET = "wpi-grpc.sock"
NOTIFY_SUFFIX = "_notify.sock"
CLAIM_SUFFIX = ".wpi-claims"
SHARD_MARK = "__shard_"
# Drivers allocate in these units but free the size that was asked for, so ask for whole ones.
ALLOCATION_UNIT = 2 << 20
_SOCKET_PATH_LIMIT = 107


def shard_id(buffer_id: str, shard: int) -> str:
    return f"{buffer_id}{SHARD_MARK}{shard}"


def unsharded_id(buffer_id: str) -> str:
    return re.sub(rf"{SHARD_MARK}\d+$", "", buffer_id)


def descriptor_socket(folder: Path, buffer_id: str) -> Path:
    return folder / f"{buffer_id}.sock"


def notify_socket(folder: Path, buffer_id: str) -> Path:
    return folder / f"{buffer_id}{NOTIFY_SUFFIX}"


def naming_problem(folder: Path, buffer_id: str) -> str | None:
    """Why a buffer of this name can have no sockets in ``folder``. The real drivers do not check."""
    if not buffer_id or re.search(r"[/\n\0]", buffer_id):
        return "a buffer's name must not be empty, nor hold a slash or a line break"
    path = notify_socket(folder, buffer_id)
    if (excess := len(os.fsencode(path)) - _SOCKET_PATH_LIMIT) > 0:
        return f"the path {path} is {excess} bytes too long for a Unix socket; shorten the folder or the name"
    return None
