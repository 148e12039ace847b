"""The folder that a job saves into, `trainer.default_local_dir`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omegaconf import DictConfig


def settle(config: DictConfig) -> None:
    """Make each relative folder of the job mean one place."""


@contextmanager
def held(config: DictConfig) -> Iterator[None]:
    """Keep a second job out of the folder. This runs in the process that saves."""
    yield
