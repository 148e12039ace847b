"""Starts the inference servers and their agent loops, as the installed release does."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from verl_compat.agent_loop import in_verl, prompts
from verl_compat.cluster import placement
from verl_compat.cluster.placement import own_replicas
from verl_compat.installed import choices, traits
from verl_compat.installed.patching import patch
from verl_compat.rollout import layout
from verl_compat.workers import groups

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle
    from verl.experimental.agent_loop.agent_loop import AgentLoopManager
    from verl.single_controller.ray import RayResourcePool
    from verl.workers.rollout.llm_server import LLMServerClient, LLMServerManager

    from verl_compat.installed.protocols import Original, Replica, WorkerGroup
    from verl_compat.rollout.scoring import Reward


@dataclass(frozen=True)
class Parts:
    """What each generation of verl's rollout is reduced to."""

    manager: AgentLoopManager
    client: LLMServerClient
    replicas: list[Replica]
    # Loads the trainer's weights into sleeping replicas, which wakes them.
    load_weights: Callable[[int], object]
    sleep: Callable[[], object]


def start_servers(
    config: DictConfig, group: WorkerGroup | None, pool: RayResourcePool | None, reward: Reward, cleanup: ExitStack
) -> Parts:
    """With their agent loops. With no worker `group`, the servers take GPUs of their own."""
    if group is not None:
        groups.send_merged_lora(group, config, own_gpus=False)
    if traits.PUSHES_WEIGHTS:
        parts = _start_with_explicit_sync(config, group, pool, reward, cleanup)
    else:
        parts = _start_with_implicit_sync(config, group, cleanup)
    in_verl.allow_greedy_rows(parts.manager.agent_loop_workers)
    prompts.hold_agent_loops(parts.manager.agent_loop_workers, config)
    return parts


def _start_with_explicit_sync(
    config: DictConfig, group: WorkerGroup | None, pool: RayResourcePool | None, reward: Reward, cleanup: ExitStack
) -> Parts:
    """From verl 0.7.1: a checkpoint engine manager brings the weights when it is told to."""
    from verl.checkpoint_engine import CheckpointEngineManager
    from verl.utils.config import omega_conf_to_dataclass

    manager, servers = start_managers(config, group, pool, reward.streaming_workers, cleanup)
    section, replicas = config.actor_rollout_ref.rollout, servers.rollout_replicas
    sync_class = choices.configured_class(section, "checkpoint_manager_class", CheckpointEngineManager)
    # By position: the second parameter is renamed in 0.9.0.
    sync = sync_class(omega_conf_to_dataclass(section.checkpoint_engine), group, replicas)
    if group is not None:
        sync.sleep_replicas()
    return Parts(manager, _client(config, servers), replicas, sync.update_weights, sync.sleep_replicas)


def start_managers(
    config: DictConfig,
    group: WorkerGroup | None,
    pool: RayResourcePool | None,
    scorers: list[ActorHandle] | None,
    cleanup: ExitStack,
) -> tuple[AgentLoopManager, LLMServerManager]:
    """The agent loop manager, and the manager of its servers. On 0.7.1 they are one object."""
    from verl.experimental.agent_loop import AgentLoopManager

    agent = config.actor_rollout_ref.rollout.agent
    manager_class = choices.configured_class(agent, "agent_loop_manager_class", AgentLoopManager)
    gpus = {"worker_group": group, "rollout_resource_pool": pool}
    if traits.SERVER_MANAGER:
        from verl.workers.rollout.llm_server import LLMServerManager

        servers = _owned(LLMServerManager.create(config=config, **gpus), cleanup)
        manager = manager_class.create(
            config=config, llm_client=servers.get_client(), reward_loop_worker_handles=scorers
        )
    else:
        manager = servers = _owned(
            manager_class.create(config=config, reward_loop_worker_handles=scorers, **gpus), cleanup
        )
    cleanup.callback(placement.kill, manager.agent_loop_workers)
    return manager, servers


def _owned(servers: LLMServerManager, cleanup: ExitStack) -> LLMServerManager:
    own_replicas(servers.rollout_replicas, cleanup)
    cleanup.callback(placement.kill, [servers.global_load_balancer])
    return servers


def _client(config: DictConfig, servers: LLMServerManager) -> LLMServerClient:
    if traits.SERVER_MANAGER:
        return servers.get_client()
    from verl.experimental.agent_loop.agent_loop import AsyncLLMServerManager

    handles = list(zip(servers.server_addresses, servers.server_handles, strict=True))
    return AsyncLLMServerManager(config, handles, servers.global_load_balancer)


def _start_with_implicit_sync(config: DictConfig, group: WorkerGroup | None, cleanup: ExitStack) -> Parts:
    """Up to verl 0.7.0: the manager owns the servers, and waking them is what brings the weights."""
    from verl.experimental.agent_loop.agent_loop import AsyncLLMServerManager

    manager = start_early_manager(config, group, cleanup)
    # A copy generates, so that the manager itself can still wake and sleep.
    steady = copy.copy(manager)
    steady.wake_up = steady.sleep = _only_generate.around(manager.wake_up)
    manager.generate_sequences = steady.generate_sequences
    # The client shuffles the list that it is given.
    client = in_verl.separate_requests(AsyncLLMServerManager(config, list(manager.server_handles)))
    return Parts(manager, client, manager.rollout_replicas, lambda step: manager.wake_up(), manager.sleep)


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopManager.wake_up", when=~traits.PUSHES_WEIGHTS)
def _only_generate(_skipped: Original) -> None:
    """Generating must not sync the weights or put the servers to sleep, as on later releases."""


def start_early_manager(config: DictConfig, group: WorkerGroup | None, cleanup: ExitStack) -> AgentLoopManager:
    """The agent loop manager of verl 0.6.0 to 0.7.0, with its servers."""
    from verl.experimental.agent_loop.agent_loop import AgentLoopManager

    # Otherwise the manager would start a second reward model.
    config = copy.deepcopy(config)
    config.reward_model.enable_resource_pool = False
    agent = config.actor_rollout_ref.rollout.agent
    manager_class = choices.configured_class(agent, "agent_loop_manager_class", AgentLoopManager)
    if group is None or not layout.stays_in_workers(config):
        manager = manager_class(config, group)
        own_replicas(manager.rollout_replicas, cleanup)
    elif (earlier := layout.earlier_servers(group)) and earlier.replicas:
        manager = manager_class.__new__(manager_class)
        manager.rollout_replicas = earlier.replicas
        manager.server_handles = [replica.server_handle for replica in earlier.replicas]
        manager.server_addresses = [replica.server_address for replica in earlier.replicas]
        with _keep_servers.on(manager), _keep_servers.on(manager, name="sleep"):
            manager.__init__(config, group)
    else:
        manager = manager_class(config, group)
    cleanup.callback(placement.kill, manager.agent_loop_workers)
    return manager


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopManager._initialize_llm_servers", when=~traits.PUSHES_WEIGHTS)
def _keep_servers(_skipped: Original) -> None:
    """vLLM starts only once in a worker, so a second Rollout takes over the sleeping servers of the first."""
