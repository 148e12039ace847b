"""Which of verl's training loops runs a job, and what the installed release's loops cannot do.

This module loads no verl. Each loop's own module has a `train(config, session)`.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from verl_compat.detection import detect
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.native import choices, datasets, lookup, traits
from verl_compat.native.settings import put

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.trainer.base import Mode
    from verl_compat.trainer.session import Session


class Finished(Exception):
    """Leaves verl's loop where it would go past the last step."""


def train(config: DictConfig, session: Session, *subclass: type) -> None:
    mode = session.trainer.mode
    name = "v1" if mode == "colocated" and choices.uses_v1(config) else mode
    loop = import_module(f"{__package__}.{name}")
    datasets.provide(session.algorithm.data, config)
    loop.train(config, session, *subclass)


def require(mode: Mode) -> None:
    if mode == "fully_async" and not traits.ASYNC_TRAINER:
        raise UnavailableError(
            f"mode='fully_async' needs verl's fully async trainer, which this verl {detect().version} does not "
            f"contain. It is in the wheels from {lookup.releases_of(traits.ASYNC_TRAINER.probe)}, and in a 0.7.1 "
            "checkout. Install one of those, or use another mode."
        )
    if mode == "separate":
        lookup.find_stable("SeparateRayPPOTrainer")


def choose(config: DictConfig, mode: Mode) -> None:
    """Set the keys that choose the loop, and refuse what it cannot do."""
    remax, reward_model = config.algorithm.adv_estimator == "remax", choices.needs_reward_model(config)
    if mode == "colocated":
        _choose_colocated(config, remax)
    if mode == "separate" and reward_model and not traits.PUSHES_WEIGHTS:
        raise ConfigError(
            f"Separate mode cannot use a reward model on verl {detect().version}. "
            "Use colocated mode, or verl 0.7.1 or later."
        )
    if remax and reward_model and traits.PUSHES_WEIGHTS and not traits.GREEDY_ROWS:
        raise ConfigError(
            f"With a reward model, ReMax on verl {detect().version} would take the baseline's score "
            "for every reply's. Score with a function, or move to verl 0.8.0 or later."
        )


def _choose_colocated(config: DictConfig, remax: bool) -> None:
    if choices.uses_v1(config) and (v1_mode := config.trainer.v1.trainer_mode) != "sync":
        raise ConfigError(
            f"trainer.v1.trainer_mode={v1_mode} does not exist on other releases, and hooks cannot "
            "follow it. Leave it at sync, and choose mode='separate' or mode='fully_async' in run."
        )
    if choices.uses_v1(config) and remax:
        # Only the earlier trainer generates the baseline.
        put(config, "trainer.use_v1", False)
    if not choices.uses_v1(config) and not traits.RAY_TRAINER:
        raise UnavailableError(
            f"{'algorithm.adv_estimator=remax' if remax else 'trainer.use_v1=false'} needs RayPPOTrainer, which "
            f"verl {detect().version} no longer has. It is in {lookup.releases_of(traits.RAY_TRAINER.probe)}."
        )
    if choices.uses_v1(config) and find_spec("transfer_queue") is None:
        raise UnavailableError(
            f"The default trainer of verl {detect().version} needs TransferQueue. "
            "Run `pip install TransferQueue`, or set trainer.use_v1=false."
        )
