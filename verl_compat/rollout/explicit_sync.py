"""verl 0.7.1 and later: a checkpoint engine manager brings the weights when it is told to."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat import probes
from verl_compat.rollout.parts import Parts, configured_class, own_replicas
from verl_compat.workers import placement

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.rollout.reward import Reward


def start(config: DictConfig, group: Any, pool: Any, reward: Reward, cleanup: ExitStack) -> Parts:
    from verl.checkpoint_engine import CheckpointEngineManager
    from verl.experimental.agent_loop import AgentLoopManager
    from verl.utils.config import omega_conf_to_dataclass

    section = config.actor_rollout_ref.rollout
    manager_class = configured_class(section.agent, "agent_loop_manager_class", AgentLoopManager)
    build = _with_server_manager if probes.exists("verl.workers.rollout.llm_server") else _with_own_servers
    manager, client, replicas = build(manager_class, config, group, pool, reward.streaming_workers, cleanup)
    cleanup.callback(placement.kill, manager.agent_loop_workers)

    sync_class = configured_class(section, "checkpoint_manager_class", CheckpointEngineManager)
    # By position: the second parameter is renamed in 0.9.0.
    sync = sync_class(omega_conf_to_dataclass(section.checkpoint_engine), group, replicas)
    if group is not None:
        sync.sleep_replicas()
    return Parts(manager, client, replicas, sync.update_weights, sync.sleep_replicas)


def _with_own_servers(
    manager_class: Any, config: DictConfig, group: Any, pool: Any, scorers: Any, cleanup: ExitStack
) -> tuple[Any, Any, list[Any]]:
    """0.7.1."""
    from verl.experimental.agent_loop.agent_loop import AsyncLLMServerManager

    manager = manager_class.create(
        config=config, worker_group=group, rollout_resource_pool=pool, reward_loop_worker_handles=scorers
    )
    own_replicas(manager.rollout_replicas, cleanup)
    cleanup.callback(placement.kill, [manager.global_load_balancer])
    servers = list(zip(manager.server_addresses, manager.server_handles, strict=True))
    return manager, AsyncLLMServerManager(config, servers, manager.global_load_balancer), manager.rollout_replicas


def _with_server_manager(
    manager_class: Any, config: DictConfig, group: Any, pool: Any, scorers: Any, cleanup: ExitStack
) -> tuple[Any, Any, list[Any]]:
    """0.8.0 and later."""
    from verl.workers.rollout.llm_server import LLMServerManager

    servers = LLMServerManager.create(config=config, worker_group=group, rollout_resource_pool=pool)
    own_replicas(servers.get_replicas(), cleanup)
    cleanup.callback(placement.kill, [servers.global_load_balancer])
    manager = manager_class.create(config=config, llm_client=servers.get_client(), reward_loop_worker_handles=scorers)
    return manager, servers.get_client(), servers.get_replicas()
