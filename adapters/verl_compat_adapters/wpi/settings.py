"""The engine's settings: ``engine_kwargs.wpi`` and the ``WPI_*`` variables."""

from __future__ import annotations

import logging
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from verl_compat import ConfigError, UnavailableError

_PREFIX = "checkpoint_engine.engine_kwargs.wpi"


@dataclass(frozen=True)
class Settings:
    buffer_id: str = "verl-weights"
    claim_id: str = ""
    socket_dir: str = field(default_factory=lambda: os.environ.get("WPI_SOCKET_DIR") or "/run/wpi/sockets")
    driver_port: int = 50051
    zero_copy: bool = False
    timeout: float = 300.0
    gpus_per_propagate: int = 0  # as many as the driver can
    same_node_transfers: bool = False

    @classmethod
    def from_kwargs(cls, kwargs: Mapping[str, object]) -> Settings:
        defaults = cls()
        names = [setting.name for setting in fields(cls)]
        values = {}
        for name, value in kwargs.items():
            # The upstream plugin takes rollout_dtype and casts nothing either.
            if name == "rollout_dtype" or value is None:
                continue
            if name not in names:
                raise ConfigError(f"{_PREFIX}.{name} is not a setting. The settings are {', '.join(names)}.")
            values[name] = _checked(name, value, type(getattr(defaults, name)))
        return cls(**values)

    @property
    def folder(self) -> Path:
        return Path(self.socket_dir).expanduser().absolute()

    # A wait on the driver ends first and a reader's wait last, so that the peer nearest to a fault is the
    # one that reports it.
    @property
    def driver_timeout(self) -> float:
        return min(60.0, self.timeout / 2)

    @property
    def landing_timeout(self) -> float:
        return self.timeout / 2

    @property
    def reader_timeout(self) -> float:
        return self.timeout + min(10.0, self.timeout / 2)

    @property
    def settle_seconds(self) -> float:
        """How long a transfer is given to end, once no living process can see it."""
        return self.timeout / 10


def _checked(name: str, value: object, kind: type) -> Any:
    if kind is bool:
        if not isinstance(value, bool):
            raise ConfigError(f"{_PREFIX}.{name} must be true or false, not {value!r}.")
        return value
    if kind is str:
        return str(value)
    try:
        number = kind(str(value))
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        wanted = "whole number" if kind is int else "number"
        raise ConfigError(f"{_PREFIX}.{name} must be a positive {wanted}, not {value!r}.")
    return number


def require_grpc() -> None:
    try:
        import_module("verl_compat._grpc_schema")
    except ImportError as error:
        raise UnavailableError(f"WPI needs grpcio and protobuf ({error}). Install verl-compat's `wpi` extra.") from None


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in {"1", "true", "yes"}


def is_time_sliced() -> bool:
    return bool(os.environ.get("TIMESLICE_JOB_ID", "").strip())


def running_ray() -> ModuleType | None:
    """The ray module if this process is part of a cluster, else None. Never imports it."""
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None


def node_address() -> str:
    """The address under which other drivers know this node's driver."""
    if address := os.environ.get("WPI_NODE_IP", "").strip():
        return address
    if is_on("WPI_USE_GCE_METADATA"):
        raise ConfigError(
            "WPI_USE_GCE_METADATA is set, but this engine never asks a cloud metadata server. "
            "Set WPI_NODE_IP to the host's address (in Kubernetes, from the field status.hostIP)."
        )
    ray = running_ray()
    return ray.util.get_node_ip_address() if ray else "127.0.0.1"


def driver_gpu(local_index: int) -> int:
    """The driver's index for the GPU that nvidia-smi, in this container, lists as ``local_index``."""
    listed = os.environ.get("WPI_GPU_INDICES", "").strip()
    if not listed:
        return local_index
    indices = [index.strip() for index in listed.split(",")]
    if local_index >= len(indices) or not all(index.isdecimal() for index in indices):
        raise ConfigError(
            f"WPI_GPU_INDICES={listed} must give the host's index for each GPU of this container, "
            f"as in 4,5,6,7. This worker has the container's GPU {local_index}."
        )
    return int(indices[local_index])


def apply_logging_level() -> None:
    level = os.environ.get("VERL_LOGGING_LEVEL", "").strip().upper() or "WARN"
    logger = logging.getLogger(__package__)
    try:
        logger.setLevel(level)
    except ValueError:
        raise ConfigError(f"VERL_LOGGING_LEVEL must be DEBUG, INFO, WARN or ERROR, not {level}.") from None
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.addFilter(_is_shown_nowhere_else)
        logger.addHandler(handler)


def _is_shown_nowhere_else(record: logging.LogRecord) -> bool:
    """Importing vLLM can raise the level of the root logger's handlers to ERROR."""
    return all(record.levelno < handler.level for handler in logging.root.handlers)
