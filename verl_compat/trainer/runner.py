"""The Ray actor that holds verl's trainer and the user's hooks, in every mode."""

import _thread
import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from omegaconf import DictConfig

from verl_compat.cluster import shipping
from verl_compat.native import pools
from verl_compat.native.trainer import loops
from verl_compat.trainer.algorithm import Algorithm
from verl_compat.trainer.base import Metrics, Mode, Trainer
from verl_compat.trainer.session import Session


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
        session = Session(_with_config(Trainer if native_subclass else chosen, config, orders.mode))
        with session.running(), _interruptible(orders.stop_key):
            pools.pin(config)
            if orders.algorithm and orders.reward_key:
                orders.algorithm.start(config, session, orders.reward_key)
            loops.train(config, session, *([chosen] if native_subclass else []))
        return session.last_metrics


def _with_config(chosen: type[Trainer] | Trainer, config: DictConfig, mode: Mode) -> Trainer:
    """The attributes come before __init__, which can then read them and need not call super()."""
    trainer = chosen.__new__(chosen) if isinstance(chosen, type) else chosen
    trainer.config, trainer.mode = config, mode
    if isinstance(chosen, type):
        chosen.__init__(trainer)
    return trainer


@contextmanager
def _interruptible(stop_key: str) -> Iterator[None]:
    """Ray cannot interrupt a plain actor's method, so a thread does it when the driver asks."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.5):
            if shipping.read(stop_key) and not over.is_set():
                _thread.interrupt_main()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()
