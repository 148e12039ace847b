"""Chooses between the legacy workers and the engine workers."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.native import choices
from verl_compat.native.workers import engine, legacy

if TYPE_CHECKING:
    from omegaconf import DictConfig


def start(config: DictConfig, pool: Any, cleanup: ExitStack) -> dict[str, Any]:
    """The groups `actor`, `ref` and `critic`, with their models built."""
    return (engine if choices.uses_engine(config) else legacy).start(config, pool, cleanup)


def calls(config: DictConfig, actor: Any, ref: Any, critic: Any) -> engine.Calls | legacy.Calls:
    """The group decides, not the config: projects bring workers of their own."""
    return (engine if hasattr(actor, "set_loss_fn") else legacy).Calls(config, actor, ref, critic)
