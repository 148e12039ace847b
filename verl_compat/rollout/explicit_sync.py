"""verl 0.7.1 and later: a checkpoint engine manager brings the weights when it is told to."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import placement
from verl_compat.cluster.placement import own_replicas
from verl_compat.installed import traits
from verl_compat.installed.choices import configured_class
from verl_compat.rollout.parts import Parts

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.rollout.scoring import Reward


def start(config: DictConfig, group: Any, pool: Any, reward: Reward, cleanup: ExitStack) -> Parts:
    from verl.checkpoint_engine import CheckpointEngineManager
    from verl.utils.config import omega_conf_to_dataclass

    manager, servers = start_agent_loops(config, group, pool, reward.streaming_workers, cleanup)
    section, replicas = config.actor_rollout_ref.rollout, servers.rollout_replicas
    sync_class = configured_class(section, "checkpoint_manager_class", CheckpointEngineManager)
    # By position: the second parameter is renamed in 0.9.0.
    sync = sync_class(omega_conf_to_dataclass(section.checkpoint_engine), group, replicas)
    if group is not None:
        sync.sleep_replicas()
    return Parts(manager, _client(config, servers), replicas, sync.update_weights, sync.sleep_replicas)


def start_agent_loops(config: DictConfig, group: Any, pool: Any, scorers: Any, cleanup: ExitStack) -> tuple[Any, Any]:
    """The agent loop manager, and the manager of its servers. On 0.7.1 they are one object."""
    from verl.experimental.agent_loop import AgentLoopManager

    agent = config.actor_rollout_ref.rollout.agent
    manager_class = configured_class(agent, "agent_loop_manager_class", AgentLoopManager)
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


def _owned(servers: Any, cleanup: ExitStack) -> Any:
    own_replicas(servers.rollout_replicas, cleanup)
    cleanup.callback(placement.kill, [servers.global_load_balancer])
    return servers


def _client(config: DictConfig, servers: Any) -> Any:
    if traits.SERVER_MANAGER:
        return servers.get_client()
    from verl.experimental.agent_loop.agent_loop import AsyncLLMServerManager

    handles = list(zip(servers.server_addresses, servers.server_handles, strict=True))
    return AsyncLLMServerManager(config, handles, servers.global_load_balancer)
