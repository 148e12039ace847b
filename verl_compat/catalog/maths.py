"""Where the releases' default trainers and workers compute or log other numbers from the same samples."""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

from verl_compat.catalog.releases import RELEASES, parse_release, read_ranges
from verl_compat.errors import ConfigError

KEY = "verl_compat.like"
#: The values of `KEY` that are no release.
STABLE, INSTALLED = "stable", "installed"
#: The release that the job was written for. `build(source=...)` sets it.
SOURCE_KEY = "verl_compat.source"
#: `verl-compat run` sets this to the same, or to `INSTALLED` for a program that was written for verl itself.
SOURCE_VARIABLE = "VERL_COMPAT_WRITTEN_FOR"
#: A section for what settling a config has found out. Users do not set it.
SETTLED = "verl_compat.settled"


class Rule(Enum):
    """The releases that follow a rule, and what it changes. docs/numbers.md describes them."""

    WHOLE_BATCH_POLICY_LOSS = "0.8.0-", "the actor's gradient"
    WHOLE_BATCH_VALUE_LOSS = "0.9.0-", "the critic's gradient"
    SUMMED_VALUE_LOSS = "0.8.0", "the critic's gradient"
    DYNAMIC_CRITIC = "0.8.0-", "the critic's micro-batches"
    NORM_IS_MEAN_OF_RESPONSES = "0.7.1-", "the scale of seq-mean-token-sum-norm"
    COUNTS_MASKED_RESPONSES = "0.6.0", "the weight of a fully masked response"
    REUSES_LOG_PROBS = "0.6.0-0.7.1", "whether a single mini-batch reads old_log_probs"
    GSPO_READS_AGG_MODE = "0.9.1-", "whether gspo reads loss_agg_mode"
    RETURNS_CROSS_TOOL_TOKENS = "0.9.0-", "the returns of reinforce_plus_plus around tool tokens"
    BALANCES_WORKLOADS = "0.6.1-", "which responses share a rank"
    BALANCES_BY_WORLD_SIZE = "0.6.0-0.6.1", "which responses share a data-parallel group"
    LONG_RESPONSES_IN_THE_MIDDLE = "0.6.1-0.8.0", "which responses share a mini-batch"
    ALWAYS_BALANCES = "0.9.0-", "whether trainer.balance_batch is read"
    SHUFFLES_MINI_BATCHES = "0.8.0-", "whether FSDP reads actor.shuffle"
    STATEFUL_SAMPLER = "0.7.0-", "the order of shuffled data"
    DEFAULT_SEED_IS_ONE = "0.6.0", "the default of data.seed"
    LOGS_MEAN_SHARE = "0.6.0-0.6.1", "the logged losses"
    LOGS_SUM_OF_STEPS = "0.7.0-0.7.1", "the logged losses"
    LOGS_NEXT_RATE = "0.8.0-", "the logged learning rate"
    LOGS_WORKLOADS = "0.6.1", "the unit of global_seqlen"
    LONGEST_IS_THE_LIMIT = "0.9.0-", "the logged clip ratios"
    VETOES_BY_DEFAULT = "0.6.0", "the default veto of rollout_is"
    # No release follows these. Without them, a step depends on the micro-batch size or on the number of ranks.
    FIXED_MINI_BATCHES = None, "which responses share a mini-batch"
    WEIGHS_OWN_MEANS = None, "the scale of a loss that takes its own mean"
    PICKS_BY_MINI_BATCH = None, "the tokens that kl_cov and clip_cov pick"
    GSPO_READS_OTHER_MODES = None, "whether gspo reads loss_agg_mode"


class Maths(NamedTuple):
    """A set of rules: `Rule.LOGS_NEXT_RATE in maths.rules`."""

    #: A release, or `STABLE`.
    name: str
    rules: frozenset[Rule]


#: Frozen: users' curves and checkpoints depend on it. A rule that a later release brings does not join it.
_STABLE_RULES = frozenset(
    {
        Rule.WHOLE_BATCH_POLICY_LOSS,
        Rule.WHOLE_BATCH_VALUE_LOSS,
        Rule.NORM_IS_MEAN_OF_RESPONSES,
        Rule.RETURNS_CROSS_TOOL_TOKENS,
        Rule.BALANCES_WORKLOADS,
        Rule.STATEFUL_SAMPLER,
        Rule.FIXED_MINI_BATCHES,
        Rule.WEIGHS_OWN_MEANS,
        Rule.PICKS_BY_MINI_BATCH,
        Rule.GSPO_READS_OTHER_MODES,
    }
)


def parse_like(value: object) -> str:
    """A value of `KEY` in its plain spelling. Raises ConfigError for any other."""
    return INSTALLED if value == INSTALLED else maths_of(value).name


def maths_of(name: object) -> Maths:
    """Of `STABLE`, or of a release that programs run on. Raises ConfigError for any other name."""
    if name == STABLE:
        return Maths(STABLE, _STABLE_RULES)
    try:
        release = parse_release(name)
    except ConfigError:
        release = None
    if release is None or release not in RELEASES:
        raise ConfigError(f"{KEY} is {str(name)!r}. Set it to {STABLE}, {INSTALLED} or one of {', '.join(RELEASES)}.")
    return Maths(release, frozenset(rule for rule in Rule if rule.value[0] and release in read_ranges(rule.value[0])))


def maths_of_source(release: object) -> Maths:
    """For a job that was written for `release`. Those before 0.6.0 cannot be matched, and are closest to it."""
    known = parse_release(release)
    return maths_of(known if known in RELEASES else RELEASES[0])


def describe(rules: Collection[Rule]) -> str:
    return "; ".join(dict.fromkeys(rule.value[1] for rule in Rule if rule in rules))


def describe_differences(source: str, target: str) -> str | None:
    """A message for settings of `source` that plain verl `target` is to read. None if the two compute the same."""
    old, new = maths_of_source(source), maths_of_source(target)
    if old.rules == new.rules:
        return None
    return (
        f"verl {target} gives other numbers than {source} from the same samples. These differ: "
        f"{describe(old.rules ^ new.rules)}. With +{KEY}={old.name}, a job of verl_compat keeps those of {old.name}."
    )
