"""Keeps released import paths working after their code has moved."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LOOPS = "colocated engine_roles fully_async lockstep parts rollouter separate separate_wiring v1"
_BACKPORT = "algorithms ray_trainer receiver set_up weight_sync workers"

#: Each released module, and the modules that hold its names now. All are under `verl_compat`.
MODULES: dict[str, tuple[str, ...]] = {
    "agent_loop.shipping": ("cluster.shipping",),
    "check.launch.command_line": ("running.command_line",),
    "check.launch.yaml_tree": ("check.yaml_tree",),
    "check.start": ("running.start",),
    "config.job": ("config.state",),
    "names.lookup": ("native.lookup", "catalog.history"),
    "names.old_manager": ("native.rollout.old_manager",),
    "names.old_trainer": ("native.trainer.old_trainer",),
    "names.table": ("catalog.stable_names", "catalog.verdicts"),
    "names.task_runner": ("native.trainer.task_runner",),
    "rollout.explicit_sync": ("native.rollout.explicit_sync",),
    "rollout.implicit_sync": ("native.rollout.implicit_sync",),
    "rollout.parts": ("native.rollout.parts",),
    "rollout.reward": ("native.reward.scoring",),
    "trainer.background": ("_background",),
    "trainer.backport": (),
    **{f"trainer.backport.{name}": (f"native.trainer.backport.{name}",) for name in _BACKPORT.split()},
    "trainer.engines": ("native.checkpoint_engines",),
    "trainer.loops": (),
    **{f"trainer.loops.{name}": (f"native.trainer.{name}",) for name in _LOOPS.split()},
    "trainer.pinning": ("cluster.pinning", "native.pools"),
    "trainer.resuming": ("native.resuming",),
    "trainer.reward": ("native.reward.function",),
    "trainer.shipping": ("cluster.shipping",),
    "workers.batches": ("native.workers.batches",),
    "workers.engine": ("native.workers.engine",),
    "workers.legacy": ("native.workers.legacy",),
    "workers.metrics": ("native.workers.metrics",),
    "workers.placement": ("cluster.placement", "native.pools", "native.workers.groups"),
}
#: Names that a module with several homes had, and that none of those homes has.
NAMES = {
    "trainer.pinning:REQUIRE_VARIABLE": "verl_compat_adapters.timeslice.settings:REQUIRE_PINNING",
    "trainer.pinning:install": "verl_compat.native.pools:pin",
}


def keep_released_paths(search_path: list[str]) -> None:
    """A package passes its `__path__`. Python then asks here for the modules that its folder does not have."""
    if _Finder not in sys.path_hooks:
        sys.path_hooks.append(_Finder)
    search_path.append(__file__)


class _Finder(Loader):
    def __init__(self, entry: str) -> None:
        if entry != __file__:
            raise ImportError(entry)

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if (homes := MODULES.get(name.partition(".")[2])) is None:
            return None
        spec = ModuleSpec(name, self)
        spec.submodule_search_locations = None if homes else [__file__]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]
        homes = [import_module(f"verl_compat.{home}") for home in MODULES[old]]
        if len(homes) == 1:
            # The module itself, so that a patch through either path reaches its callers.
            sys.modules[module.__name__] = homes[0]
        else:
            vars(module)["__getattr__"] = partial(_find_name, old, homes)


def _find_name(old: str, homes: list[ModuleType], name: str) -> Any:
    if place := NAMES.get(f"{old}:{name}"):
        module, _, name = place.partition(":")
        homes = [import_module(module)]
    for home in homes:
        if not name.startswith("__") and hasattr(home, name):
            return getattr(home, name)
    raise AttributeError(f"module 'verl_compat.{old}' has no attribute {name!r}")
