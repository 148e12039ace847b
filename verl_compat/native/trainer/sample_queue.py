"""The TransferQueue in which the v1 trainer keeps its samples."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import transfer_queue
from omegaconf import DictConfig


@contextmanager
def running(config: DictConfig) -> Iterator[None]:
    config.transfer_queue.enable = True
    transfer_queue.init(config.transfer_queue)
    try:
        yield
    finally:
        transfer_queue.close()
