"""Starts the inference servers and their agent loops, as the installed release does."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.agent_loop import in_verl, prompts
from verl_compat.installed import choices, traits
from verl_compat.reward import contract
from verl_compat.rollout import explicit_sync, implicit_sync
from verl_compat.workers import groups

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.rollout.parts import Parts
    from verl_compat.rollout.scoring import Reward


def _start(config: DictConfig, group: Any, pool: Any, reward: Reward, cleanup: ExitStack) -> Parts:
    """With no worker `group`, the servers take GPUs of their own."""
    parts = (explicit_sync if traits.PUSHES_WEIGHTS else implicit_sync).start(config, group, pool, reward, cleanup)
    in_verl.allow_greedy_rows(parts.manager.agent_loop_workers)
    contract.hold_workers(parts.manager.agent_loop_workers, choices.reward_manager_name(config))
    return parts


def start_servers(config: DictConfig, group: Any, pool: Any, reward: Reward, cleanup: ExitStack) -> Parts:
    """With their agent loops. With no worker `group`, the servers take GPUs of their own."""
    if group is not None:
        groups.send_merged_lora(group, config, own_gpus=False)
    parts = _start(config, group, pool, reward, cleanup)
    prompts.hold_agent_loops(parts.manager.agent_loop_workers, config)
    return parts
