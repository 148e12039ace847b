"""Whether the installed verl has something, asked without importing it."""

from __future__ import annotations

from difflib import get_close_matches

from verl_compat.catalog.history import to_path
from verl_compat.catalog.stable_names import OWN_NAMES, STABLE_NAMES
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.native.lookup import first_present, unavailable

#: Each feature is there if any of its paths is.
FEATURES: dict[str, tuple[str, ...]] = {
    "checkpoint_engine": ("verl.checkpoint_engine.base:CheckpointEngineManager",),
    "engine_workers": ("verl.workers.engine_workers:ActorRolloutRefWorker",),
    "fully_async": ("verl.experimental.fully_async_policy.fully_async_trainer:FullyAsyncTrainer",),
    "legacy_workers": ("verl.workers.fsdp_workers:ActorRolloutRefWorker",),
    "llm_server": ("verl.workers.rollout.llm_server:LLMServerManager",),
    "platform_plugins": ("verl.plugin.platform:get_platform",),
    "reward_loop": ("verl.experimental.reward_loop.reward_loop:RewardLoopManager",),
    "separation": ("verl.experimental.separation.ray_trainer:SeparateRayPPOTrainer",),
    "v1_trainer": ("verl.trainer.ppo.v1.trainer_base:PPOTrainer",),
}


def has(name: str) -> bool:
    """Whether the installed verl has a stable name, a named feature or a dotted ``verl.`` path.

    False if there is no verl. A name that is none of these raises, so that a typo switches nothing off.
    """
    paths = paths_of(name)
    try:
        return first_present(paths) is not None
    except UnavailableError:
        return False


def require(name: str) -> None:
    """Like ``has``, but raises an UnavailableError that says which releases have it."""
    paths = paths_of(name)
    if first_present(paths) is None:
        raise unavailable(name, paths)


def paths_of(name: str) -> tuple[str, ...]:
    """The paths of which one must exist for ``has(name)``."""
    if name.partition(".")[0] == "verl":
        return (to_path(name),)
    known = {**{own: (module,) for own, module in OWN_NAMES.items()}, **STABLE_NAMES, **FEATURES}
    if name not in known:
        near = get_close_matches(name, known)
        advice = f"Did you mean {' or '.join(near)}?" if near else f"The features are {', '.join(FEATURES)}."
        raise ConfigError(f"{name!r} is not a stable name, a feature or a dotted path into verl. {advice}")
    return known[name]
