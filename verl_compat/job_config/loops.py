"""Which of verl's training loops runs a job, and what the installed release's loops cannot do."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed import choices, lookup, traits
from verl_compat.installed.choices import put
from verl_compat.installed.detection import detect
from verl_compat.job_config.engines import ROLLOUT

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.installed.choices import Mode


_ESTIMATOR = "algorithm.adv_estimator"
_TOKEN_BASELINES = ("optimal_token_baseline", "tir_optimal_token_baseline")
_SUM_PI_SQUARED = "actor_rollout_ref.actor.calculate_sum_pi_squared"
#: What only RayPPOTrainer honours: a key, and its values, or None for any that is set.
_NOT_IN_V1 = (
    # v1 generates no greedy baseline.
    (_ESTIMATOR, ("remax",)),
    # It gives the estimator neither the entries of the reward's dict nor the actor's sums.
    (_ESTIMATOR, ("gdpo", *_TOKEN_BASELINES)),
    (_SUM_PI_SQUARED, None),
    # It writes the advantages of the resampled responses to the responses that had those places.
    ("algorithm.use_pf_ppo", None),
    # It always builds verl's own class.
    (f"{ROLLOUT}.checkpoint_manager_class", None),
)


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
        _choose_colocated(config)
    if mode == "separate" and reward_model and not traits.PUSHES_WEIGHTS:
        raise ConfigError(
            f"Separate mode cannot use a reward model on verl {detect().version}. "
            "Use colocated mode, or verl 0.7.1 or later."
        )
    if remax and reward_model and traits.PUSHES_WEIGHTS and not traits.GREEDY_ROWS:
        raise ConfigError(
            f"With a reward model, ReMax on verl {detect().version} would take the baseline's score "
            "for every response's. Score with a function, or move to verl 0.8.0 or later."
        )


def prepare_estimator(config: DictConfig) -> None:
    """For one of verl's own. The optimal token baselines would fail after the first batch is sampled."""
    from omegaconf import OmegaConf

    if (name := config.algorithm.adv_estimator) not in _TOKEN_BASELINES:
        return
    if traits.LEGACY_WORKERS:
        raise ConfigError(f"verl {detect().version} cannot run {_ESTIMATOR}={name}. Move to verl 0.8.0 or later.")
    if OmegaConf.select(config, key := "algorithm.rollout_correction.bypass_mode"):
        raise ConfigError(f"{_ESTIMATOR}={name} needs the forward pass that {key} leaves out. Set that to false.")
    put(config, _SUM_PI_SQUARED, True)


def _not_in_v1(config: DictConfig) -> str | None:
    from omegaconf import OmegaConf

    for key, values in _NOT_IN_V1:
        if (value := OmegaConf.select(config, key)) and (values is None or value in values):
            return f"{key}={value}"
    return None


def _choose_colocated(config: DictConfig) -> None:
    if choices.uses_v1(config) and (v1_mode := config.trainer.v1.trainer_mode) != "sync":
        raise ConfigError(
            f"trainer.v1.trainer_mode={v1_mode} does not exist on other releases, and hooks cannot "
            "follow it. Leave it at sync, and choose mode='separate' or mode='fully_async' in run."
        )
    if (setting := _not_in_v1(config)) and choices.uses_v1(config):
        put(config, "trainer.use_v1", False)
    if not choices.uses_v1(config) and not traits.RAY_TRAINER:
        raise UnavailableError(
            f"{setting or 'trainer.use_v1=false'} needs RayPPOTrainer, which "
            f"verl {detect().version} no longer has. It is in {lookup.releases_of(traits.RAY_TRAINER.probe)}."
        )
    if choices.uses_v1(config) and find_spec("transfer_queue") is None:
        raise UnavailableError(
            f"The default trainer of verl {detect().version} needs TransferQueue. "
            "Run `pip install TransferQueue`, or set trainer.use_v1=false."
        )
