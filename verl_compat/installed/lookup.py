"""Asks the installed verl's source what it has, and loads it. Asking imports nothing."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from verl_compat.catalog import history, span
from verl_compat.catalog.api import Api
from verl_compat.catalog.history import to_path
from verl_compat.catalog.source import SourceTree
from verl_compat.catalog.stable_names import OWN_NAMES, STABLE_NAMES, is_present
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed.detection import detect


def installed_api() -> Api:
    return _api(detect().path.parent)


def exists(path: str) -> bool:
    """Whether there is a ``verl.a.b``, ``verl.a.b:Name`` or ``verl.a.b:Class.member``."""
    return installed_api().find(path) is not None


def takes(path: str, parameter: str) -> bool:
    """Whether the function, method or constructor at ``path`` names ``parameter``."""
    signature = installed_api().signature(path)
    return signature is not None and parameter in signature.parameters


@cache
def _api(root: Path) -> Api:
    return Api(SourceTree(root))


def first_present(paths: Iterable[str]) -> str | None:
    """The first of ``paths`` that gives something with the installed verl."""
    # Probed, not tried: a missing dependency must come through as itself, not as a missing name.
    verl = installed_api()
    return next((path for path in paths if is_present(path, verl)), None)


def releases_of(*paths: str) -> str:
    return span(history.releases_with_any(paths))


def load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(module), name) if name else import_module(module)


def find_stable(name: str) -> str:
    if (path := first_present(STABLE_NAMES[name])) is None:
        raise unavailable(name, STABLE_NAMES[name])
    return path


def load_stable(name: str) -> Any:
    return load(find_stable(name))


def unavailable(name: str, paths: Iterable[str]) -> UnavailableError:
    advice = "Nor has any other release. Check the spelling with `verl-compat explain`."
    if releases := releases_of(*paths):
        advice = f"It is in {releases}. Install one of those, or test verl_compat.has({name!r}) first."
    return UnavailableError(f"verl {detect().version} has no {name}. {advice}")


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
