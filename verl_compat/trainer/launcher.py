"""Starts an actor of ours through verl's `run_ppo`, which joins Ray and sets up profiling."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

from verl_compat.cluster import environment
from verl_compat.installed import choices, lookup, traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray import ObjectRef
    from ray.actor import ActorClass

    from verl_compat.installed.protocols import Original

    #: Takes the config and the actor's runtime environment, and returns Ray's reference to the job's result.
    Start = Callable[[DictConfig, dict[str, object]], ObjectRef]


def launch(config: DictConfig, start: Start) -> None:
    """Returns when the job has ended."""
    from verl.trainer import main_ppo
    from verl.utils import device

    # A driver with no accelerator knows nothing of the nodes', and verl 0.9 would take them for CUDA.
    if traits.CHOOSES_DEVICE and device.get_torch_device().is_available():
        device.auto_set_device(config)
    runner = _TaskRunner(start, {})
    with environment.taking_verl_runtime_env():
        if traits.LAUNCHER_TAKES_RUNNER:
            _verl_run_ppo()(config, task_runner_class=runner)
        else:
            with _start_ours.apply(runner.remote), _start_ours.on(main_ppo.TaskRunner, runner.options, name="options"):
                _verl_run_ppo()(config)


@patch("verl.trainer.main_ppo:TaskRunner.remote", when=~traits.LAUNCHER_TAKES_RUNNER)
def _start_ours(ours: Callable[..., object], _original: Original, **options: object) -> object:
    """The `run_ppo` of verl 0.6.0 takes no other task runner."""
    return ours(**options)


def launch_own(config: DictConfig, runner_class: ActorClass | None) -> None:
    """Start the program's task runner, or with None verl's."""
    if runner_class is None:
        _verl_run_ppo()(config)
    else:
        _verl_run_ppo()(config, task_runner_class=runner_class)


def default_runner(config: DictConfig) -> ActorClass | None:
    """What `run_ppo(config)` starts. None where verl's own function still has a default."""
    import ray
    from verl.trainer import main_ppo

    if not traits.V1_TRAINER:
        return None
    if (assigned := vars(main_ppo).get("TaskRunner")) is not None:
        return assigned if hasattr(assigned, "remote") else ray.remote(num_cpus=1)(assigned)
    return main_ppo.TaskRunnerV1 if choices.uses_v1(config) else lookup.load("verl.trainer.main_ppo_v0:TaskRunner")


def _verl_run_ppo() -> Original:
    """Under `verl-compat run`, ours has its name."""
    from verl.trainer import main_ppo

    return getattr(main_ppo.run_ppo, "original", main_ppo.run_ppo)


class _TaskRunner:
    """Stands where `run_ppo` expects an actor class."""

    def __init__(self, start: Start, runtime_env: dict[str, object]) -> None:
        self._start, self._runtime_env = start, runtime_env

    def options(self, runtime_env: dict[str, object]) -> _TaskRunner:
        return _TaskRunner(self._start, runtime_env)

    def remote(self) -> SimpleNamespace:
        return SimpleNamespace(run=SimpleNamespace(remote=lambda config: self._start(config, self._runtime_env)))
