"""The release that a program was written for, and how its trainer's parts differ from today's."""

from __future__ import annotations

import os
from dataclasses import dataclass

from verl_compat.catalog.releases import read_ranges
from verl_compat.errors import UnavailableError
from verl_compat.installed import traits

#: It holds the release while its contracts are on, so that other processes turn them on too.
SOURCE = "VERL_COMPAT_FROM"
#: `verl-compat run --allow-loss`, for the dropped settings that show only once the program has made its config.
ALLOW_LOSS = "VERL_COMPAT_ALLOW_LOSS"
#: Set by `verl-compat run`: verl's entry points and the program's own trainers go through our stages.
RUN = "VERL_COMPAT_RUN"
#: `verl-compat run --keep`: the absolute folder that holds the kept `verl/`.
KEPT = "VERL_COMPAT_KEPT"
#: Under `verl-compat run --from`: the sentence that gives the `--keep` command, if that can run the job.
KEEP_ADVICE = "VERL_COMPAT_KEEP_ADVICE"
#: The settings that verl would drop and the program's own code reads, with spaces between them.
OWN_KEYS = "VERL_COMPAT_OWN_KEYS"
#: For Ray's workers: the driver's working directory as it joined Ray.
DRIVER_FOLDER = "VERL_COMPAT_DRIVER_FOLDER"
#: The modules whose task runner `verl_compat.run` can stand in for.
ENTRY_POINTS = (
    "verl.trainer.main_ppo",
    "verl.trainer.main_ppo_v0",
    "verl.trainer.main_ppo_sync",
    "verl.experimental.fully_async_policy.fully_async_main",
)

#: The releases whose contracts we can give, and the part of them that has each way of working.
ADAPTED = "0.6.0-0.7.1"
TOKENIZED_ROWS = "0.6.0-0.6.1"
REWARD_IN_TRAINER = "0.6.0-0.7.0"


@dataclass(frozen=True)
class Source:
    release: str

    @property
    def can_be_adapted(self) -> bool:
        """The adapters stand where the legacy workers stood, so the installed verl must have none."""
        return self.release in read_ranges(ADAPTED) and not traits.LEGACY_WORKERS

    @property
    def tokenizes_rows(self) -> bool:
        """The dataset gives token ids, and with `rollout.mode=sync` the worker group continues them."""
        return self.release in read_ranges(TOKENIZED_ROWS)

    @property
    def scores_in_trainer(self) -> bool:
        """The trainer calls a `reward_fn`. In the same releases, generating is what syncs the weights."""
        return self.release in read_ranges(REWARD_IN_TRAINER)


def or_keep(refusal: str) -> str:
    """For the refusal of something that works on the older release itself."""
    return "\n".join(filter(None, [refusal, os.environ.get(KEEP_ADVICE)]))


def current() -> Source:
    if not (release := os.environ.get(SOURCE)):
        raise UnavailableError(
            "This process does not know which verl the program was written for. "
            "Call verl_compat.aliases.install(source=...) before ray.init()."
        )
    return Source(release)
