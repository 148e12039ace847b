"""The settings that follow from a job's algorithm: its estimator, its filter, its data and its order of rows."""

from __future__ import annotations

from dataclasses import dataclass

from omegaconf import DictConfig, OmegaConf

from verl_compat.algorithms.registry import chosen_advantage
from verl_compat.catalog.maths import SETTLED, Rule
from verl_compat.errors import ConfigError
from verl_compat.installed import traits
from verl_compat.installed.choices import Mode, put
from verl_compat.installed.detection import detect
from verl_compat.maths import choice
from verl_compat.reward import checks

ESTIMATOR = "algorithm.adv_estimator"
TOKEN_BASELINES = ("optimal_token_baseline", "tir_optimal_token_baseline")
SUM_PI_SQUARED = "actor_rollout_ref.actor.calculate_sum_pi_squared"
FILTER = "algorithm.filter_groups"
#: The loader's batches in one round of sampling, in a job that filters groups.
BATCHES_PER_ROUND = f"{SETTLED}.batches_per_round"
#: The user's `trainer.balance_batch`.
BALANCES = f"{SETTLED}.balance_batch"


@dataclass(frozen=True)
class Given:
    """Which of these `run` was given beside the config."""

    keep_group: bool = False
    batch_reward: bool = False
    train_dataset: bool = False
    val_dataset: bool = False
    sampler: bool = False

    def filters(self, config: DictConfig) -> bool:
        return self.keep_group or filters_by_metric(config)

    def needs_early_scores(self, config: DictConfig) -> bool:
        """Whether each response must be scored as soon as it is sampled. Only agent loops do that."""
        return self.batch_reward or self.filters(config)


def filters_by_metric(config: DictConfig) -> bool:
    return bool(OmegaConf.select(config, f"{FILTER}.enable"))


def prepare(config: DictConfig, mode: Mode, given: Given) -> None:
    """The last part of settling a config for `run`. This changes it in place."""
    if given.needs_early_scores(config):
        _require_early_scores(config, mode, given.filters(config))
    if given.filters(config):
        _prepare_filter(config)
    _prepare_data(config, given)
    _prepare_estimator(config)
    put(config, BALANCES, config.trainer.balance_batch)
    if (maths := choice.chosen(config)) and Rule.FIXED_MINI_BATCHES in maths.rules:
        # Only then does verl's trainer ask us for the order of the rows.
        config.trainer.balance_batch = True


def _require_early_scores(config: DictConfig, mode: Mode, filters: bool) -> None:
    what = f"Filtering groups (keep_group or {FILTER})" if filters else "batch_reward"
    if filters and mode == "fully_async":
        raise ConfigError(
            f"{what} does not work in fully_async mode, whose rollout stops when it has sampled enough for the next "
            "sync. Use colocated or separate mode."
        )
    if config.algorithm.adv_estimator == "remax":
        raise ConfigError(f"{what} cannot be used with ReMax, whose baseline is sampled and scored apart.")
    if advice := checks.why_scores_come_late(config):
        raise ConfigError(f"{what} needs each response's score as soon as it is sampled. {advice}")


def _prepare_filter(config: DictConfig) -> None:
    """verl's loader is to give one training batch at a time, however many a round of sampling takes."""
    if filters_by_metric(config):
        if not (metric := OmegaConf.select(config, f"{FILTER}.metric")):
            raise ConfigError(f"Set {FILTER}.metric to seq_reward, or to an entry of the reward's dict, such as acc.")
        if metric == "seq_final_reward" and config.algorithm.use_kl_in_reward:
            raise ConfigError(f"Groups are filtered before the KL penalty is known. Set {FILTER}.metric=seq_reward.")
    size = config.data.train_batch_size
    prompts = config.data.get("gen_batch_size") or size
    if prompts % size:
        raise ConfigError(f"data.gen_batch_size ({prompts}) must be a multiple of data.train_batch_size ({size}).")
    put(config, BATCHES_PER_ROUND, prompts // size)
    if "gen_batch_size" in config.data:
        config.data.gen_batch_size = size


def _prepare_data(config: DictConfig, given: Given) -> None:
    """Each dataset gets a mark in place of its files."""
    if given.train_dataset and not (config.trainer.val_before_train or config.trainer.test_freq > 0):
        # verl loads validation data even if it never validates.
        config.data.val_files = "<train_dataset>"
    for split, is_given in (("train", given.train_dataset), ("val", given.val_dataset)):
        if not is_given:
            continue
        for key in ("data.custom_cls.path", f"data.{split}_max_samples"):
            if OmegaConf.select(config, key) not in (None, -1):
                raise ConfigError(f"{key} applies to files, and would be ignored for {split}_dataset. Unset it.")
        config.data[f"{split}_files"] = f"<{split}_dataset>"
    if given.sampler:
        # A loader's own processes would read ahead of the sampler's updates.
        config.data.dataloader_num_workers = 0


def _prepare_estimator(config: DictConfig) -> None:
    """verl's optimal token baselines would fail after the first batch is sampled."""
    if (name := config.algorithm.adv_estimator) not in TOKEN_BASELINES or chosen_advantage(config) is not None:
        return
    if traits.LEGACY_WORKERS:
        raise ConfigError(f"verl {detect().version} cannot run {ESTIMATOR}={name}. Move to verl 0.8.0 or later.")
    if OmegaConf.select(config, key := "algorithm.rollout_correction.bypass_mode"):
        raise ConfigError(f"{ESTIMATOR}={name} needs the forward pass that {key} leaves out. Set that to false.")
    put(config, SUM_PI_SQUARED, True)
