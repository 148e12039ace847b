"""The stages of a job. `run`, `Workers` with `Rollout`, and `verl-compat run` all call these."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from verl_compat.aliases.source import ALLOW_LOSS, OWN_KEYS
from verl_compat.cluster import logs, placement, signals
from verl_compat.native import choices, output_folder, pools, prompts, resuming, settings
from verl_compat.native.like import settings as like
from verl_compat.native.reward import contract
from verl_compat.native.rollout import generation, layout
from verl_compat.native.watch import Watch
from verl_compat.native.workers import mends

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.native.reward.scoring import Reward
    from verl_compat.native.rollout.parts import Parts


def settle(config: DictConfig, *, verls_loop: bool = False, resumes: bool = False) -> None:
    """Refuse what the installed verl would ignore, and set what it needs. This changes `config` in place.

    `verls_loop` says that verl's colocated or separate trainer drives the workers. `resumes` says that the job
    follows `trainer.resume_mode`, which `Workers` does not.
    """
    from omegaconf import OmegaConf

    from verl_compat.config import refuse_losses
    from verl_compat.config.tree import flatten, nest

    if not os.environ.get(ALLOW_LOSS):
        own = os.environ.get(OWN_KEYS, "").split()
        refuse_losses(nest({k: v for k, v in flatten(config).items() if k not in own}) if own else config)
    OmegaConf.resolve(config)
    output_folder.settle(config)
    like.prepare(config, resumes=resumes)
    settings.mend(config, verls_loop=verls_loop)


def check_checkpoint(config: DictConfig) -> None:
    """For a job that follows `trainer.resume_mode`. It needs no cluster, so it comes first."""
    resuming.check(config)


def check_cluster(config: DictConfig, *, gpus: int = 0, new_servers: bool = True) -> None:
    """Join Ray, and refuse a job for which it has no room."""
    pools.connect(config)
    placement.require_free(gpus)
    if new_servers:
        layout.refuse_second_servers(config)


def start_workers(trainer: Any, config: DictConfig) -> ExitStack:
    """For a trainer that is about to start its workers. Its groups get our fixes until the result is closed."""
    from verl_compat.native.trainer import place_in_data

    place_in_data.check_before_workers(trainer)
    return mends.mending_new_groups(config)


def start_servers(config: DictConfig, group: Any, pool: Any, reward: Reward, cleanup: ExitStack) -> Parts:
    """With their agent loops. With no worker `group`, the servers take GPUs of their own."""
    if group is not None:
        mends.send_merged_lora(group, config, own_gpus=False)
    parts = generation.start(config, group, pool, reward, cleanup)
    prompts.hold_agent_loops(parts.manager.agent_loop_workers, config)
    return parts


def score(agent_loop_workers: Iterable[Any], config: DictConfig) -> None:
    """A reward that is no finite number is refused, with its row. `start_servers` does this for its own agent loops."""
    contract.hold_workers(agent_loop_workers, choices.reward_manager_name(config))


@contextmanager
def save(config: DictConfig, watching: Watch) -> Iterator[Callable[[Any], None]]:
    """Holds the output folder. Give the trainer to the result, and each of its saves leaves a whole checkpoint."""
    from verl_compat.native.trainer import saving

    with output_folder.held(config):
        yield lambda trainer: saving.guard(trainer, watching.uninterrupted, config)


def watch(stop_key: str | None = None) -> Watch:
    """For the process of a trainer. Inside its `watching()`, a dead actor or the driver's stop ends the job."""
    signals.restore_sigterm()
    return Watch(stop_key)


def clean_up() -> ExitStack:
    """Add to it what the job starts. Closing it ends those, and then waits for the last lines of the job's log."""
    cleanup = ExitStack()
    cleanup.callback(logs.flush)
    return cleanup
