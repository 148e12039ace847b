"""The Ray actor that holds verl's trainer and the user's hooks, in every mode."""

import math
import os
import pickle
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from verl_compat.cluster import signals
from verl_compat.native import output_folder, pools
from verl_compat.native.trainer import loops
from verl_compat.trainer.algorithm import Algorithm
from verl_compat.trainer.base import Metrics, Mode, Trainer
from verl_compat.trainer.session import Session
from verl_compat.trainer.watch import Watch


@dataclass(frozen=True)
class Orders:
    """What the driver gives the actor, apart from the config."""

    mode: Mode
    trainer: bytes
    variables: dict[str, str]
    stop_key: str
    reward_key: str | None
    algorithm: Algorithm | None = None


#: The released name.
Job = Orders


class Runner:
    def run(self, config: DictConfig, orders: Orders) -> Metrics:
        os.environ.update(orders.variables)
        chosen = pickle.loads(orders.trainer)
        native_subclass = isinstance(chosen, type) and not issubclass(chosen, Trainer)
        signals.restore_sigterm()
        watch = Watch(orders.stop_key)
        session = _GuardedSession(_with_config(Trainer if native_subclass else chosen, config, orders.mode))
        session.watch = watch
        with output_folder.held(config), session.running(), watch.watching():
            pools.pin(config)
            if orders.algorithm and orders.reward_key:
                orders.algorithm.start(config, session, orders.reward_key)
            loops.train(config, session, *([chosen] if native_subclass else []))
        return session.last_metrics


class _GuardedSession(Session):
    """Keeps a stop from cutting off a save, or the release of the lock."""

    watch: Watch

    def begin_init(self, native: Any) -> None:
        """Every loop hands over verl's trainer here, before it starts a worker."""
        from verl_compat.native.trainer import place_in_data, saving

        place_in_data.check_before_workers(native)
        saving.guard(native, self.watch.uninterrupted)
        super().begin_init(native)

    def give_back_gpus(self) -> None:
        with self.watch.uninterrupted(math.inf):
            super().give_back_gpus()


def _with_config(chosen: type[Trainer] | Trainer, config: DictConfig, mode: Mode) -> Trainer:
    """The attributes come before __init__, which can then read them and need not call super()."""
    trainer = chosen.__new__(chosen) if isinstance(chosen, type) else chosen
    trainer.config, trainer.mode = config, mode
    if isinstance(chosen, type):
        chosen.__init__(trainer)
    return trainer
