"""verl 0.6.0 to 0.7.0: the manager owns the servers, and waking them is what brings the weights."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.agent_loop import in_verl
from verl_compat.cluster import placement
from verl_compat.cluster.placement import own_replicas
from verl_compat.installed import choices
from verl_compat.rollout import parts
from verl_compat.rollout.parts import Parts

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.rollout.scoring import Reward


def start(config: DictConfig, group: Any, pool: Any, reward: Reward, cleanup: ExitStack) -> Parts:
    from verl.experimental.agent_loop.agent_loop import AsyncLLMServerManager

    manager = start_agent_loops(config, group, cleanup)
    # As from 0.7.1, generating must neither sync the weights nor put the servers to sleep.
    steady = copy.copy(manager)
    steady.wake_up = steady.sleep = lambda: None
    manager.generate_sequences = steady.generate_sequences
    # The client shuffles the list that it is given.
    client = in_verl.separate_requests(AsyncLLMServerManager(config, list(manager.server_handles)))
    return Parts(manager, client, manager.rollout_replicas, lambda step: manager.wake_up(), manager.sleep)


def start_agent_loops(config: DictConfig, group: Any, cleanup: ExitStack) -> Any:
    """The agent loop manager, with its servers."""
    from verl.experimental.agent_loop.agent_loop import AgentLoopManager

    # Otherwise the manager would start a second reward model.
    config = copy.deepcopy(config)
    config.reward_model.enable_resource_pool = False
    manager_class = choices.configured_class(
        config.actor_rollout_ref.rollout.agent, "agent_loop_manager_class", AgentLoopManager
    )
    if group is None or not parts.stays_in_workers(config):
        manager = manager_class(config, group)
        own_replicas(manager.rollout_replicas, cleanup)
    elif (earlier := parts.earlier_servers(group)) and earlier.replicas:
        manager = _over_sleeping_servers(manager_class, earlier.replicas, config, group)
    else:
        manager = manager_class(config, group)
    cleanup.callback(placement.kill, manager.agent_loop_workers)
    return manager


def _over_sleeping_servers(manager_class: Any, replicas: list[Any], config: DictConfig, group: Any) -> Any:
    manager = manager_class.__new__(manager_class)
    manager.rollout_replicas = replicas
    manager.server_handles = [replica.server_handle for replica in replicas]
    manager.server_addresses = [replica.server_address for replica in replicas]
    manager._initialize_llm_servers = manager.sleep = lambda: None
    manager.__init__(config, group)
    del manager._initialize_llm_servers, manager.sleep
    return manager
