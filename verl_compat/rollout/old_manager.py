"""FullyAsyncAgentLoopManager, for the wheels that have none."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from verl.experimental.agent_loop.agent_loop import AgentLoopManager

from verl_compat.errors import UnavailableError
from verl_compat.installed.detection import detect

_PAUSING = "verl_compat.Rollout.sync_weights, or mode='fully_async' on a verl that has it"
_REPLACEMENTS = {
    "cancel": _PAUSING,
    "resume": _PAUSING,
    "create": "verl_compat.Rollout.create",
    "generate_single_sample_async": "verl_compat.Rollout.agenerate_sequences",
    "generate_sequences_single": "verl_compat.Rollout.agenerate_sequences",
    "wake_up": "verl_compat.Rollout.wake",
    "sleep": "verl_compat.Rollout.sleep",
    "clear_kv_cache": "verl_compat.Rollout.sync_weights, which clears the cache",
    "reset_prefix_cache": "verl_compat.Rollout.sync_weights, which clears the cache",
}


class FullyAsyncAgentLoopManager(AgentLoopManager):
    """verl's AgentLoopManager. The methods that only the fully async one had raise, and name their replacement."""


def _refusing(method: str, replacement: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnavailableError(
            f"verl {detect().version} has no FullyAsyncAgentLoopManager.{method}. Use {replacement}."
        )

    return refuse


for _method, _replacement in _REPLACEMENTS.items():
    if not hasattr(AgentLoopManager, _method):
        setattr(FullyAsyncAgentLoopManager, _method, staticmethod(_refusing(_method, _replacement)))
