"""A prompt means the same on each release, in a dataset and in an agent loop."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omegaconf import DictConfig


def check_dataset(dataset: Any, config: DictConfig) -> None:
    """Refuse a row that cannot be trained on. `dataset` is verl's, and `config` is the whole job's."""


def hold_agent_loops(agent_loop_workers: Iterable[Any], config: DictConfig) -> None:
    """Make these Ray actors obey `data.truncation` and `do_sample`. Call it before their first request."""
