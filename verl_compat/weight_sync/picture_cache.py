"""Keeps vLLM from reusing what an earlier vision tower made of a picture. verl empties that cache only from 0.9.0.

Older vLLMs have no call that empties it. It is keyed by a picture's hash, so the hash changes with each sync.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import shipping
from verl_compat.installed import choices, traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle

    from verl_compat.installed.protocols import Original


@dataclass
class _Syncs:
    # None where nothing tells the server of a sync. It then reuses no picture.
    count: int | None


def hold_servers(agent_loop_workers: Sequence[ActorHandle], config: DictConfig) -> None:
    """The agent loop workers know the servers, however the job was started."""
    if traits.CLEARS_PICTURE_CACHE or choices.rollout_name(config) != "vllm":
        return
    for servers in shipping.run_in(agent_loop_workers[:1], _known_to):
        if traits.SERVER_MANAGER:
            servers = [server for part in shipping.run_in(servers, _behind) for server in part]
        shipping.run_in(servers, hold_server)


def hold_server(server: Any) -> None:
    syncs = _Syncs(0 if server.engine.vllm_config.cache_config.enable_prefix_caching else None)
    # A server that outlives its Rollout comes here twice, and must not count from zero again.
    syncs = vars(server).setdefault("_verl_compat_syncs", syncs)
    _count_sync.on(server.engine, syncs)
    _hash_with_sync.apply(syncs)


def _known_to(worker: Any) -> list[ActorHandle]:
    """A vision model's servers, or from 0.8.0 their load balancer."""
    if getattr(worker, "processor", None) is None:
        return []
    if traits.SERVER_MANAGER:
        return [worker.llm_client._load_balancer]
    client = worker.server_manager
    return list(client._server_id_to_handle.values() if traits.PUSHES_WEIGHTS else client.server_handles)


def _behind(balancer: Any) -> list[ActorHandle]:
    return list(balancer._servers.values())


@patch("vllm.v1.engine.async_llm:AsyncLLM.reset_prefix_cache", when=~traits.CLEARS_PICTURE_CACHE)
async def _count_sync(syncs: _Syncs, reset: Original, *args: object, **options: object) -> object:
    """verl empties the prefix cache at each sync, and leaves the cache of encoded pictures."""
    if syncs.count is not None:
        syncs.count += 1
    return await reset(*args, **options)


@patch("vllm.multimodal.hasher:MultiModalHasher.hash_kwargs", when=~traits.CLEARS_PICTURE_CACHE)
def _hash_with_sync(syncs: _Syncs, hash_of: Original, /, **parts: object) -> str:
    """A picture that comes again would be served as the vision tower of an earlier step saw it."""
    return hash_of(**parts, verl_compat_sync=uuid.uuid4().hex if syncs.count is None else syncs.count)
