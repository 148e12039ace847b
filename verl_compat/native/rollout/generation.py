"""Starts the rollout in the installed release's way."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.native import agent_loops, choices, traits
from verl_compat.native.reward import contract
from verl_compat.native.rollout import explicit_sync, implicit_sync

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.native.reward.scoring import Reward
    from verl_compat.native.rollout.parts import Parts


def start(config: DictConfig, group: Any, pool: Any, reward: Reward, cleanup: ExitStack) -> Parts:
    """With no worker `group`, the servers take GPUs of their own."""
    parts = (explicit_sync if traits.PUSHES_WEIGHTS else implicit_sync).start(config, group, pool, reward, cleanup)
    agent_loops.allow_greedy_rows(parts.manager.agent_loop_workers)
    contract.hold_workers(parts.manager.agent_loop_workers, choices.reward_manager_name(config))
    return parts
