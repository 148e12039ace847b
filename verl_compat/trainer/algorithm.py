"""The user's functions and data for one run: checked in the driver, and put to work in the job's actor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from verl_compat.algorithms.functions import BatchReward
from verl_compat.algorithms.registry import chosen_advantage, chosen_policy_loss
from verl_compat.cluster import shipping
from verl_compat.errors import ConfigError
from verl_compat.native import choices, settings
from verl_compat.native.reward import function, scoring
from verl_compat.native.trainer import loops
from verl_compat.shipped import TRAINERS, job_variables
from verl_compat.trainer import groups
from verl_compat.trainer.base import Mode, Trainer, overrides
from verl_compat.trainer.data import Data
from verl_compat.trainer.registry import find_trainer

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.trainer.session import Session


class Algorithm:
    """Making one changes `config` in place, for the parts that need other settings."""

    def __init__(
        self,
        config: DictConfig,
        mode: Mode,
        trainer: type | Trainer,
        *,
        reward: Callable[..., Any] | None = None,
        batch_reward: Callable[[Any], Any] | None = None,
        **data: Any,
    ) -> None:
        for name, given in (("reward", reward), ("batch_reward", batch_reward)):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be callable, not {given!r}.")
        require_lock(trainer)
        scoring.check_function_beside_model(config, mode, reward)
        if only_batch_reward := batch_reward is not None and reward is None and not scoring.has_source(config):
            # verl would look for a scorer of its own for each reply's data source.
            reward = _unscored
        self._reward = None if reward is None else shipping.pickled(reward)
        self.batch_reward = None if batch_reward is None else BatchReward(batch_reward)
        filters = groups.is_on(config) or overrides(trainer, "keep_group")
        if filters or batch_reward is not None:
            _require_early_scores(config, mode, filters)
        self.group_filter = groups.GroupFilter(config) if filters else None
        self.data = Data(config, mode, needs_answers=not only_batch_reward, **data)
        self.advantage, self.policy_loss = chosen_advantage(config), chosen_policy_loss(config)
        if self.advantage is None:
            loops.prepare_estimator(config)
        readers = (self.group_filter, self.batch_reward, self.advantage, data.get("sampler"))
        #: Whether a function of the user's gets the batch, which must then have the dataset's columns.
        self.reads_batch = overrides(trainer, "on_batch") or any(reader is not None for reader in readers)

    def start(self, config: DictConfig, session: Session, reward_key: str) -> None:
        session.algorithm = self
        if self._reward is not None:
            shipping.write(reward_key, self._reward)
            function.point_config_at(config, reward_key)


def require_lock(trainer: type | Trainer = Trainer) -> None:
    """Refuse a job that takes no lock, where an adapter's variables say that it shares its GPUs."""
    if not job_variables() or overrides(trainer, "gpu_lock"):
        return
    for name in TRAINERS:
        if setting := getattr(find_trainer(name), "required_by", lambda: None)():
            raise ConfigError(
                f"{setting} is set, but this job would use the shared GPUs without their lock. Train with "
                f"+async_training.trainer_name={name}, or with a subclass of that trainer. Or unset {setting}."
            )


def _require_early_scores(config: DictConfig, mode: Mode, filters: bool) -> None:
    what = f"Filtering groups (keep_group or {groups.KEY})" if filters else "batch_reward"
    if filters and mode == "fully_async":
        raise ConfigError(
            f"{what} does not work in fully_async mode, whose rollout stops when it has sampled enough for the next "
            "sync. Use colocated or separate mode."
        )
    if config.algorithm.adv_estimator == "remax":
        raise ConfigError(f"{what} cannot be used with ReMax, whose baseline is sampled and scored apart.")
    if advice := scoring.why_scores_come_late(config):
        raise ConfigError(f"{what} needs each reply's score as soon as it is sampled. {advice}")
    if not choices.uses_servers(config):
        settings.use_servers(config)
        settings.mend(config, verls_loop=True)


def _unscored(**_: Any) -> float:
    return 0.0
