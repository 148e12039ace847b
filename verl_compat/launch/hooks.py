"""Where an unmodified program meets our stages. `aliases.install` calls these as the modules are imported.

Each of Ray's workers loads this module, so it imports little.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any

from verl_compat.aliases import propagation
from verl_compat.cluster import shutdown
from verl_compat.installed import traits
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original
from verl_compat.installed.source import RUN, SOURCE

if TYPE_CHECKING:
    from omegaconf import DictConfig


@patch("ray._private.runtime_env.uv_runtime_env_hook:hook")
def add_aliases(hook: Original, runtime_env: Mapping[str, object] | None) -> Mapping[str, object]:
    """Under `uv run`, Ray calls this hook in place of the one that sends the aliases to its workers."""
    # verl passes `working_dir=None`, which the hook takes for a path.
    given = {key: value for key, value in (runtime_env or {}).items() if value is not None}
    return propagation.with_aliases(hook(given))


@patch("ray._private.worker:disconnect")
def show_last_lines(disconnect: Original, *args: object, **options: object) -> None:
    """A program that calls `ray.shutdown` as its job ends would lose the last step's log."""
    shutdown.flush()
    disconnect(*args, **options)


@patch("verl.single_controller.ray.base:RayWorkerGroup.__init__")
def host_trainer(start: Original, *args: object, **options: object) -> None:
    """A program's own trainer needs our stages, and every trainer starts its workers here, whatever its class."""
    # An older trainer is hosted already, by `legacy_api.groups`.
    if os.environ.get(RUN) and not os.environ.get(SOURCE):
        from verl_compat.trainer import hosting

        hosting.host_caller(_settle)
    start(*args, **options)


def _settle(config: DictConfig) -> DictConfig:
    from verl_compat.reward import sandbox
    from verl_compat.trainer import hosting

    sandbox.use_here(hosting.settle_in_place(config))
    return config


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopManager._init_agent_loop_workers", when=~traits.PUSHES_WEIGHTS)
def use_sandbox(start: Any) -> None:
    """These workers start scorers that ignore the sandbox's url, and a program may have them with no trainer."""
    from verl_compat.reward import sandbox

    start()
    sandbox.use_in_agent_loops(start.__self__.agent_loop_workers, start.__self__.config)


@patch("verl.experimental.reward_loop.reward_loop:RewardLoopManager.__init__")
def fix_reward_loop(start: Any, *args: object, **options: object) -> None:
    """A program's own trainer would wait for ever for a reward model on its own GPUs, which nothing wakes."""
    from verl_compat.reward import reward_loop

    start(*args, **options)
    reward_loop.fix(start.__self__, start.__self__.config)


@patch("transfer_queue:init")
def start_own_queue(init: Original, conf: DictConfig | None = None) -> object:
    """verl's v1 task runner would share its queue, and so its samples, with each other job on the cluster."""
    # Only the call that starts a queue has a config.
    if os.environ.get(RUN) and conf is not None:
        from verl_compat.trainer.loops import v1_queue

        if v1_queue.NAMESPACE_VARIABLE not in os.environ:
            v1_queue.prepare(conf)
    return init(conf)


def in_transfer_queue(module: ModuleType) -> ExitStack:
    # The TransferQueue of verl 0.6 has no `init`.
    return start_own_queue.on(module) if hasattr(module, "init") else ExitStack()


def in_agent_loops(module: ModuleType) -> ExitStack:
    return use_sandbox.on(module.AgentLoopManager)


def in_reward_loop(module: ModuleType) -> ExitStack:
    # Up to 0.7.0 the agent loops start the scorers, and wake the model.
    return fix_reward_loop.on(module.RewardLoopManager) if traits.PUSHES_WEIGHTS else ExitStack()


def in_uv_hook(module: ModuleType) -> ExitStack:
    return add_aliases.on(module)


def in_ray(module: ModuleType) -> ExitStack:
    return show_last_lines.on(module)


def in_worker_groups(module: ModuleType) -> ExitStack:
    return host_trainer.on(module.RayWorkerGroup)
