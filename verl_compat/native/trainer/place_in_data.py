"""Loads a checkpoint into a trainer that samples, trains and syncs in turn, and finds its place in the data."""

from collections.abc import Callable
from typing import Any


def resume(trainer: Any, load_checkpoint: Callable[[], None], *, counts_epochs: bool) -> None:
    """`load_checkpoint` is verl's own. `counts_epochs` says that the trainer's loop runs once for each epoch."""
    load_checkpoint()
    if counts_epochs:
        _leave_finished_epoch(trainer)


def _leave_finished_epoch(trainer: Any) -> None:
    """A loader saved on its last batch resumes empty, and verl would count that as a whole epoch."""
    loader = trainer.train_dataloader
    if trainer.global_steps % len(loader) == 0 and getattr(loader, "next_iter_state", None):
        next(iter(loader), None)
