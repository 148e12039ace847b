"""verl's `run_ppo` under `verl-compat run`: `verl_compat.run` trains where it can, and else the task runner."""

from __future__ import annotations

import copy
import os
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt
from omegaconf import DictConfig, OmegaConf

from verl_compat.checkpoints import resuming
from verl_compat.cluster import shutdown
from verl_compat.config.decisions import FILTER_GROUPS
from verl_compat.installed import choices
from verl_compat.installed.choices import Mode, put
from verl_compat.installed.source import ENTRY_POINTS, KEPT
from verl_compat.trainer import hosting, launcher, run

if TYPE_CHECKING:
    from ray.actor import ActorClass

_MAIN, _MAIN_V0, _MAIN_SYNC, _FULLY_ASYNC = ENTRY_POINTS
#: The stable name `TaskRunner`.
_PLAIN_V0 = "verl_compat.trainer.loops.task_runner"
_as_imported: dict[str, dict[str, object]] = {}


def in_entry_point(module: ModuleType) -> ExitStack:
    undo = ExitStack()
    if (original := vars(module).get("run_ppo")) and original.__module__ == module.__name__:
        # No `@patch`: Ray pickles a program's functions with their globals, and this may be one of those.
        vars(run_ppo)["original"], vars(module)["run_ppo"] = original, run_ppo
        undo.callback(vars(module).update, run_ppo=original)
    _as_imported[module.__name__] = _names(module)
    return undo


def run_ppo(config: DictConfig, task_runner_class: ActorClass | None = None) -> None:
    """In place of `verl.trainer.main_ppo.run_ppo`."""
    config = copy.deepcopy(config)
    OmegaConf.set_readonly(config, False)
    runner_class = task_runner_class or launcher.default_runner(config)
    home = _MAIN if runner_class is None else getattr(runner_class, "__ray_actor_class__", runner_class).__module__
    if home in (_MAIN, _MAIN_V0, _PLAIN_V0) and "use_v1" in config.trainer:
        put(config, "trainer.use_v1", home == _MAIN)
    if mode := _mode(config, home):
        run(config, mode=mode)
        return
    if home.startswith("verl.") and OmegaConf.select(config, FILTER_GROUPS) and home != _MAIN:
        hosting.refuse(f"{home} does not read {FILTER_GROUPS}. Turn it off, or train with verl_compat.run.")
    hosting.settle_in_place(config)
    resuming.check(config)
    with shutdown.clean_up():
        launcher.launch_own(config, runner_class)


def _mode(config: DictConfig, home: str) -> Mode | None:
    """The mode of `run` that does what the task runner of this module would."""
    # A kept verl may be a fork, whose task runner does more than that of its release.
    if KEPT in os.environ:
        return None
    if home not in (*ENTRY_POINTS, _PLAIN_V0) or any(_is_changed(sys.modules[name]) for name in (_MAIN, home)):
        return None
    if home == _FULLY_ASYNC:
        return "fully_async"
    if home == _MAIN_SYNC:
        # `run` has another trainer, so it takes over only for other maths, and for what this one would ignore.
        needs_run = hosting.unread_keys(config) or hosting.differing_rules(config)
        return "colocated" if needs_run or OmegaConf.select(config, FILTER_GROUPS) else None
    return None if choices.uses_v1(config) and config.trainer.v1.trainer_mode != "sync" else "colocated"


def _is_changed(module: ModuleType) -> bool:
    """Whether the program has replaced something in the module of an entry point, or in one of its classes."""
    before, now = _as_imported.get(module.__name__), _names(module)
    # Our own patches are wrapt's wrappers.
    return before is not None and any(
        before.get(name) is not value and not isinstance(value, wrapt.FunctionWrapper) for name, value in now.items()
    )


def _names(module: ModuleType) -> dict[str, object]:
    names = dict(vars(module))
    for name, value in vars(module).items():
        if isinstance(value, type) and value.__module__ == module.__name__:
            names.update({f"{name}.{member}": each for member, each in vars(value).items()})
    return {name: value for name, value in names.items() if not name.endswith("__") or name.endswith(".__init__")}
