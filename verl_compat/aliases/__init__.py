"""Makes the import paths of other verl releases work on this one. Nothing happens until ``install()``."""

from __future__ import annotations

import os
import sys

from verl_compat.adapter_paths import PROJECT_PATCHES
from verl_compat.aliases import propagation
from verl_compat.aliases.finder import AliasFinder
from verl_compat.catalog.releases import parse_release, read_ranges, span
from verl_compat.errors import ConfigError
from verl_compat.installed.detection import detect
from verl_compat.installed.source import ADAPTED, ALLOW_LOSS, ENTRY_POINTS, KEPT, RUN, SOURCE, Source

__all__ = ["install", "uninstall"]

_HOOKS = "verl_compat.launch.hooks"
_ALWAYS = {**PROJECT_PATCHES, "ray._private.runtime_env.uv_runtime_env_hook": f"{_HOOKS}:in_uv_hook"}
_FOR_JOBS = {**_ALWAYS, "ray._private.worker": f"{_HOOKS}:in_ray"}
_UNDER_RUN = {
    **_FOR_JOBS,
    **dict.fromkeys(ENTRY_POINTS, "verl_compat.launch.entry_points:in_entry_point"),
    "verl.single_controller.ray.base": f"{_HOOKS}:in_worker_groups",
    "verl.experimental.agent_loop.agent_loop": f"{_HOOKS}:in_agent_loops",
    "verl.experimental.reward_loop.reward_loop": f"{_HOOKS}:in_reward_loop",
    "verl.experimental.fully_async_policy.fully_async_rollouter": "verl_compat.trainer.hosted_rollouter:in_rollouter",
    "transfer_queue": f"{_HOOKS}:in_transfer_queue",
}
_FOR_KEPT = {"ray.client_builder": "verl_compat.kept_verl.nodes:in_client_builder"}


def install(source: str | None = None) -> None:
    """Supply what the installed verl lacks, here and in the workers of a later ``ray.init``.

    Without ``source``, a name that verl has is never replaced. With it, a trainer that was written for that
    release gets its contracts and its config: see docs/upgrading.md. Calling this again does nothing.
    """
    detect()
    release = _release_to_adapt(source) if source else os.environ.get(SOURCE)
    if not _finders():
        propagation.start()
        AliasFinder().attach()
    finder = _finders()[0]
    if release and not finder.source:
        os.environ[SOURCE] = release
        finder.keep_contracts_of(release)
    finder.add_hooks(_UNDER_RUN if os.environ.get(RUN) else _FOR_JOBS if release else _ALWAYS)
    finder.add_hooks(_FOR_KEPT if KEPT in os.environ else {})


def uninstall() -> None:
    """Undo ``install()``. Objects that were already imported stay valid."""
    for finder in _finders():
        finder.detach()
        propagation.stop()
        os.environ.pop(SOURCE, None)


def _release_to_adapt(source: str) -> str | None:
    release, earlier = parse_release(source), os.environ.get(SOURCE)
    if earlier and earlier != release:
        raise ConfigError(f"This program already has the contracts of verl {earlier}. It cannot have {release}'s too.")
    if release == detect().release:
        return None
    if not Source(release).can_be_adapted:
        if os.environ.get(ALLOW_LOSS):
            return None
        raise ConfigError(
            f"The program cannot get the contracts of verl {release} on {detect().version}. "
            f"Contracts have adapters only from {span(read_ranges(ADAPTED))} to 0.8.0 and later. Fix what "
            f"`verl-compat check --from {release}` lists, and call install() with no source for the import paths."
        )
    if not earlier and propagation.ray_is_running():
        raise ConfigError("Ray's workers would not get the older contracts. Call aliases.install() before ray.init().")
    return release


def _finders() -> list[AliasFinder]:
    return [finder for finder in sys.meta_path if isinstance(finder, AliasFinder)]
