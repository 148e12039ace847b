"""Advantage estimators and policy losses by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from verl_compat.algorithms.functions import Advantage, PolicyLoss

if TYPE_CHECKING:
    from omegaconf import DictConfig

Function = TypeVar("Function", bound=Callable[..., object])
ADVANTAGES: dict[str, Callable[..., object]] = {}
POLICY_LOSSES: dict[str, Callable[..., object]] = {}


def register_advantage(name: str) -> Callable[[Function], Function]:
    """Decorator that lets `algorithm.adv_estimator=<name>` select `function(batch, config)` in `run`.

    `batch` is the step's padded DataProto. `config` is the job's `algorithm` section, and also has the job's other
    sections. It returns one advantage for each response token, or those and a dict of metrics.
    """
    return _registering("register_advantage", ADVANTAGES, name, ("batch", "config"), by_keyword=False)


def register_policy_loss(name: str) -> Callable[[Function], Function]:
    """Decorator that lets `actor_rollout_ref.actor.policy_loss.loss_mode=<name>` select a loss, in `run` and `Workers`.

    It is called by keyword with `old_log_prob`, `log_prob`, `advantages`, `response_mask` and `config`, which is the
    actor's section and also has the job's other sections. It returns one loss for each token, or those and a dict
    of metrics. They are aggregated as `loss_agg_mode` and `verl_compat.like` say.
    """
    return _registering("register_policy_loss", POLICY_LOSSES, name, PolicyLoss.PARAMETERS, by_keyword=True)


def chosen_advantage(config: DictConfig) -> Advantage | None:
    name = config.algorithm.adv_estimator
    return Advantage(name, ADVANTAGES[name], config) if name in ADVANTAGES else None


def chosen_policy_loss(config: DictConfig) -> PolicyLoss | None:
    name = config.actor_rollout_ref.actor.policy_loss.loss_mode
    return PolicyLoss(name, POLICY_LOSSES[name], config) if name in POLICY_LOSSES else None


def _registering(
    decorator: str, table: dict[str, Callable[..., object]], name: str, parameters: tuple[str, ...], *, by_keyword: bool
) -> Callable[[Function], Function]:
    if not isinstance(name, str) or not name:
        raise TypeError(f'{decorator} needs a name: write @{decorator}("mine").')

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        try:
            signature.bind(**dict.fromkeys(parameters)) if by_keyword else signature.bind(*parameters)
        except TypeError as error:
            raise TypeError(
                f"The function for {decorator}({name!r}) must take ({', '.join(parameters)}): {error}."
            ) from None
        # The last of a name wins, as when a notebook's cell runs again.
        table[name] = function
        return function

    return register
