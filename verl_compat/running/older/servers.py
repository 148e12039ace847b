"""Starts a `Rollout` for an older trainer, which may score the replies itself or bring its own reward workers."""

from __future__ import annotations

import asyncio
from typing import Any

from verl_compat import stages
from verl_compat.aliases import source
from verl_compat.native.reward import scoring
from verl_compat.native.rollout import layout
from verl_compat.rollout import Rollout
from verl_compat.rollout.threads import blocking
from verl_compat.workers import Workers
from verl_compat.workers.settings import checked_copy


@blocking
def start(config: Any, workers: Workers, scorers: list[Any] | None = None) -> Rollout:
    """As `Rollout.create`, but only `scorers` score. The servers sleep until they get their first weights."""
    config = checked_copy(config)
    layout.check_hybrid(config, workers.actor.world_size)
    stages.check_cluster(config)
    reward = scoring.Reward(streaming_workers=scorers)
    with stages.clean_up() as cleanup:
        parts = stages.start_servers(config, workers.actor, workers.pool, reward, cleanup)
        return Rollout(config, workers, parts, reward, cleanup.pop_all())


def for_tokens(config: Any, workers: Workers) -> Rollout:
    """No agent loop will run, but verl's manager needs one worker."""
    config = checked_copy(config)
    config.actor_rollout_ref.rollout.agent.num_workers = 1
    return start(config, workers)


class Replicas(list[Any]):
    """A trainer hands them to its CheckpointEngineManager, which so finds the rollout."""

    def __init__(self, rollout: Rollout) -> None:
        super().__init__(_Replica(native, rollout) for native in rollout._parts.replicas)
        self.rollout = rollout


class _Replica:
    """verl's replica is `native`. Woken by itself, it would have no weights, so all wake and sleep together."""

    def __init__(self, native: Any, rollout: Rollout) -> None:
        self.native, self._rollout = native, rollout

    def __getattr__(self, name: str) -> Any:
        if name == "native":
            raise AttributeError(name)
        return getattr(self.native, name)

    async def wake_up(self) -> None:
        # A trainer wakes every replica, and one sync serves them all.
        syncs = source.current().scores_in_trainer and self.native is self._rollout._parts.replicas[0]
        await asyncio.to_thread(self._rollout.sync_weights if syncs else self._rollout.wake)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._rollout.sleep)


class ServerHandles(list[Any]):
    """A trainer builds its client from them."""

    def __init__(self, rollout: Rollout) -> None:
        super().__init__(replica.server_handle for replica in rollout._parts.replicas)
        self.client = rollout.client
