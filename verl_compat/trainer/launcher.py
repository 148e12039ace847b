"""Starts an actor of ours through verl's `run_ppo`, which joins Ray and sets up profiling."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import environment
from verl_compat.installed import choices, lookup, traits

if TYPE_CHECKING:
    from omegaconf import DictConfig

    #: Takes the config and the actor's runtime environment, and returns Ray's reference to the job's result.
    Start = Callable[[DictConfig, dict[str, Any]], Any]


def launch(config: DictConfig, start: Start) -> None:
    """Returns when the job has ended."""
    from unittest import mock

    from verl.trainer import main_ppo
    from verl.utils import device

    if traits.CHOOSES_DEVICE:
        device.auto_set_device(config)
    with environment.taking_verl_runtime_env():
        if traits.LAUNCHER_TAKES_RUNNER:
            _verl_run_ppo()(config, task_runner_class=_TaskRunner(start, {}))
        else:
            with mock.patch.object(main_ppo, "TaskRunner", _TaskRunner(start, {})):
                _verl_run_ppo()(config)


def launch_own(config: DictConfig, runner_class: Any) -> None:
    """Start the program's task runner, or with None verl's."""
    if runner_class is None:
        _verl_run_ppo()(config)
    else:
        _verl_run_ppo()(config, task_runner_class=runner_class)


def default_runner(config: DictConfig) -> Any:
    """What `run_ppo(config)` starts. None where verl's own function still has a default."""
    import ray
    from verl.trainer import main_ppo

    if not traits.V1_TRAINER:
        return None
    if (assigned := vars(main_ppo).get("TaskRunner")) is not None:
        return assigned if hasattr(assigned, "remote") else ray.remote(num_cpus=1)(assigned)
    return main_ppo.TaskRunnerV1 if choices.uses_v1(config) else lookup.load("verl.trainer.main_ppo_v0:TaskRunner")


def _verl_run_ppo() -> Any:
    """Under `verl-compat run`, ours has its name."""
    from verl.trainer import main_ppo

    return getattr(main_ppo.run_ppo, "original", main_ppo.run_ppo)


class _TaskRunner:
    """Stands where `run_ppo` expects an actor class."""

    def __init__(self, start: Start, runtime_env: dict[str, Any]) -> None:
        self._start, self._runtime_env = start, runtime_env

    def options(self, runtime_env: dict[str, Any]) -> _TaskRunner:
        return _TaskRunner(self._start, runtime_env)

    def remote(self) -> Any:
        return SimpleNamespace(run=SimpleNamespace(remote=lambda config: self._start(config, self._runtime_env)))
