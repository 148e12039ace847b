"""The user's functions and data for one run: checked in the driver, and put to work in the job's actor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import shipping
from verl_compat.native.reward import function

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.trainer.base import Mode, Trainer
    from verl_compat.trainer.session import Session


class Algorithm:
    def __init__(
        self, config: DictConfig, mode: Mode, trainer: type | Trainer, *, reward: Callable[..., Any] | None, **data: Any
    ) -> None:
        if reward is not None and not callable(reward):
            raise TypeError(f"reward must be callable, not {reward!r}.")
        self._reward = None if reward is None else shipping.pickled(reward)

    def start(self, config: DictConfig, session: Session, reward_key: str) -> None:
        if self._reward is not None:
            shipping.write(reward_key, self._reward)
            function.point_config_at(config, reward_key)
