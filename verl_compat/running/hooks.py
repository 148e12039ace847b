"""Where an unmodified program meets our stages. `aliases.install` calls these as the modules are imported.

Each of Ray's workers loads this module, so it imports little.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from verl_compat.aliases.source import RUN
from verl_compat.cluster import logs
from verl_compat.native.patching import patch

_as_imported: dict[str, dict[str, Any]] = {}


@patch("ray._private.worker:disconnect")
def show_last_lines(disconnect: Callable[..., None], *args: Any, **options: Any) -> None:
    """A program that calls `ray.shutdown` as its job ends would lose the last step's log."""
    logs.flush()
    disconnect(*args, **options)


@patch("verl.single_controller.ray.base:RayWorkerGroup.__init__")
def host_trainer(start: Callable[..., None], *args: Any, **options: Any) -> None:
    """Every trainer starts its workers here, whatever its class and whoever has built it."""
    if os.environ.get(RUN):
        from verl_compat.running import hosting

        hosting.host_caller()
    start(*args, **options)


def in_ray(module: ModuleType) -> ExitStack:
    return show_last_lines.on(module)


def in_worker_groups(module: ModuleType) -> ExitStack:
    return host_trainer.on(module.RayWorkerGroup)


def in_entry_point(module: ModuleType) -> ExitStack:
    undo = ExitStack()
    if (verls := vars(module).get("run_ppo")) and verls.__module__ == module.__name__:
        # No `@patch`: Ray pickles a program's functions with their globals, and this may be one of those.
        vars(run_ppo)["verls"], vars(module)["run_ppo"] = verls, run_ppo
        undo.callback(vars(module).update, run_ppo=verls)
    _as_imported[module.__name__] = _names(module)
    return undo


def run_ppo(config: Any, task_runner_class: Any = None) -> None:
    """In place of `verl.trainer.main_ppo.run_ppo`."""
    from verl_compat.running import entry_points

    entry_points.train(config, task_runner_class)


def is_changed(module: ModuleType) -> bool:
    """Whether the program has replaced something in the module of an entry point, or in one of its classes."""
    before, now = _as_imported.get(module.__name__), _names(module)
    return before is not None and any(before.get(name) is not value for name, value in now.items())


def _names(module: ModuleType) -> dict[str, Any]:
    names = dict(vars(module))
    for name, value in vars(module).items():
        if isinstance(value, type) and value.__module__ == module.__name__:
            names.update({f"{name}.{member}": each for member, each in vars(value).items()})
    return {name: value for name, value in names.items() if not name.endswith("__") or name.endswith(".__init__")}
