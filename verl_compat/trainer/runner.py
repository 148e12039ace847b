"""The Ray actor that holds verl's trainer and the user's hooks, in every mode."""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

from omegaconf import DictConfig

from verl_compat.checkpoints import resuming, saving
from verl_compat.cluster import pools, watch as cluster_watch
from verl_compat.cluster.watch import Watch
from verl_compat.installed import choices
from verl_compat.installed.choices import Mode
from verl_compat.installed.source import RUN
from verl_compat.job_config import like
from verl_compat.trainer import curves, data
from verl_compat.trainer.algorithm import Algorithm
from verl_compat.trainer.base import Metrics, Trainer
from verl_compat.trainer.session import Session, log_plain_values
from verl_compat.workers import groups

if TYPE_CHECKING:
    from verl_compat.installed.protocols import VerlTrainer


class Work(Protocol):
    """What a job trains on, and how: that of `run`, or that of `sft`."""

    def move_to_object_store(self) -> None:
        """In the driver, once Ray is there."""

    def train(self, config: DictConfig, session: Session, *subclass: type) -> None:
        """In the job's actor."""


@dataclass(frozen=True)
class Reinforcement:
    algorithm: Algorithm
    reward_key: str

    def move_to_object_store(self) -> None:
        self.algorithm.data.move_to_object_store()

    def train(self, config: DictConfig, session: Session, *subclass: type) -> None:
        session.algorithm, mode = self.algorithm, session.trainer.mode
        self.algorithm.start(config, self.reward_key)
        name = "v1" if mode == "colocated" and choices.uses_v1(config) else mode
        loop = import_module(f"{__package__}.loops.{name}")
        data.provide(self.algorithm.data, config)
        loop.train(config, session, *subclass)


@dataclass(frozen=True)
class Orders:
    """What the driver gives the actor, apart from the config."""

    mode: Mode
    trainer: bytes
    variables: dict[str, str]
    stop_key: str
    work: Work


class Runner:
    def run(self, config: DictConfig, orders: Orders) -> Metrics:
        os.environ.update(orders.variables)
        # This trainer goes through the stages here, and needs no host.
        os.environ.pop(RUN, None)
        chosen = pickle.loads(orders.trainer)
        native_subclass = isinstance(chosen, type) and not issubclass(chosen, Trainer)
        watch = cluster_watch.watch(orders.stop_key)
        session = _GuardedSession(_with_config(Trainer if native_subclass else chosen, config, orders.mode))
        session.watch = watch
        with saving.save(config, watch) as session.guard_saves, ExitStack() as end, session.running(), watch.watching():
            # Nodes may have joined since the driver looked.
            resuming.check(config)
            like.refuse_late_checkpoint(config)
            session.curve = end.enter_context(curves.kept(config))
            pools.pin(config)
            log_plain_values.apply()
            orders.work.train(config, session, *([chosen] if native_subclass else []))
        return session.last_metrics


class _GuardedSession(Session):
    """Keeps a stop from cutting off a save, or the release of the lock."""

    watch: Watch
    guard_saves: Callable[[VerlTrainer], None]

    def begin_init(self, native: VerlTrainer) -> None:
        """Every loop hands over verl's trainer here, before it starts a worker."""
        groups.start_workers(native, native.config)
        self.guard_saves(native)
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
