"""Where an unmodified program meets our stages. `aliases.install` calls these as the modules are imported.

Each of Ray's workers loads this module, so it imports little.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from uuid import uuid4

from verl_compat.cluster import shutdown
from verl_compat.installed.patching import patch
from verl_compat.installed.source import RUN, SOURCE


@patch("ray._private.worker:disconnect")
def show_last_lines(disconnect: Callable[..., None], *args: Any, **options: Any) -> None:
    """A program that calls `ray.shutdown` as its job ends would lose the last step's log."""
    shutdown.flush()
    disconnect(*args, **options)


@patch("verl.single_controller.ray.base:RayWorkerGroup.__init__")
def host_trainer(start: Callable[..., None], *args: Any, **options: Any) -> None:
    """Every trainer starts its workers here, whatever its class and whoever has built it."""
    # An older trainer has been taken hold of by now.
    if os.environ.get(RUN) and not os.environ.get(SOURCE):
        from verl_compat.trainer import hosting

        hosting.host_caller(hosting.settle_in_place)
    start(*args, **options)


@patch("transfer_queue:init")
def start_own_queue(init: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """verl's v1 task runner would share its queue, and so its samples, with each other job on the cluster."""
    # Only the call that starts a queue has a config.
    if os.environ.get(RUN) and any(value is not None for value in (*args, *options.values())):
        from verl_compat.trainer.loops import v1

        if v1._NAMESPACE_VARIABLE not in os.environ:
            v1._using(f"{v1._SHARED_NAMESPACE}_{uuid4().hex}")
    return init(*args, **options)


def in_transfer_queue(module: ModuleType) -> ExitStack:
    return start_own_queue.on(module)


def in_ray(module: ModuleType) -> ExitStack:
    return show_last_lines.on(module)


def in_worker_groups(module: ModuleType) -> ExitStack:
    return host_trainer.on(module.RayWorkerGroup)
