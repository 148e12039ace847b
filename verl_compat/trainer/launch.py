"""`run`: checks a job, starts its actor through verl's own launcher, and clears up after it."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig, OmegaConf

import verl_compat
from verl_compat import probes
from verl_compat.agent_loop import with_agent_loops
from verl_compat.agent_loop.shipping import pickled
from verl_compat.errors import ConfigError, VerlCompatError
from verl_compat.rollout import layout
from verl_compat.trainer import engines, pinning, resuming, settings, shipping
from verl_compat.trainer.base import Metrics, Mode, Trainer
from verl_compat.trainer.registry import find_trainer
from verl_compat.trainer.runner import Job, Runner
from verl_compat.workers import placement

GRACE_SECONDS = 10


def run(
    config: DictConfig,
    trainer: type | Trainer | str | None = None,
    mode: Mode = "colocated",
    *,
    reward: Callable[..., Any] | None = None,
) -> Metrics:
    """Train with verl's own loop, and return the last step's metrics. `config` is left as it is.

    `trainer` is a `Trainer` subclass, instance or registered name, by default `async_training.trainer_name`.
    In separate mode it may also be a subclass of `SeparateRayPPOTrainer`.
    `reward` takes the place of the config's custom reward function, and has the same signature.
    """
    verl_compat.detect()
    config = settings.for_mode(config, mode)
    chosen = _choose(trainer, config, mode)
    if reward is not None and not callable(reward):
        raise TypeError(f"reward must be callable, not {reward!r}.")
    pinning.check_names(pinning.read_pins(config), pinning.job_pools(config, mode))
    resuming.refuse_old_megatron_layout(config)

    from ray.exceptions import RayTaskError

    variables = {name: value for name, value in os.environ.items() if name.startswith("TIMESLICE_")}
    with ExitStack() as stack:
        job = Job(
            mode=mode,
            trainer=pickled(chosen),
            variables=variables,
            stop_key=stack.enter_context(shipping.slot()),
            reward_key=None if reward is None else stack.enter_context(shipping.slot()),
        )
        launch = _Launch(config, job, None if reward is None else pickled(reward))
        stack.callback(launch.clear_up)
        try:
            return launch.through_verl()
        except (KeyboardInterrupt, SystemExit):
            locks = getattr(chosen if isinstance(chosen, type) else type(chosen), "gpu_lock", Trainer.gpu_lock)
            launch.stop(GRACE_SECONDS if locks is Trainer.gpu_lock else None)
            raise
        except RayTaskError as error:
            if isinstance(error.cause, VerlCompatError):
                raise error.cause from None
            raise


def _choose(trainer: type | Trainer | str | None, config: DictConfig, mode: Mode) -> type | Trainer:
    name = OmegaConf.select(config, "async_training.trainer_name")
    named = find_trainer(name) if name else Trainer
    if isinstance(trainer, str):
        trainer = find_trainer(trainer)
    if trainer is None:
        return named
    cls = trainer if isinstance(trainer, type) else type(trainer)
    if not issubclass(cls, Trainer):
        if not (mode == "separate" and trainer is cls and issubclass(cls, verl_compat.SeparateRayPPOTrainer)):
            raise TypeError(
                "trainer must be a verl_compat.Trainer, or in separate mode a subclass of "
                f"SeparateRayPPOTrainer, not {trainer!r}."
            )
        cls = Trainer
    # Dropping the named trainer in silence could drop its lock.
    if not issubclass(cls, named):
        raise ConfigError(
            f"async_training.trainer_name={name} selects {named.__name__}, but run was given {cls.__name__}. "
            "Remove one, or make the second a subclass of the first."
        )
    return trainer


class _Launch:
    """Stands where verl's `run_ppo` expects its task runner class, and so keeps hold of the actor."""

    def __init__(self, config: DictConfig, job: Job, reward: bytes | None) -> None:
        self._config, self._job, self._reward = config, job, reward
        self._runtime_env: dict[str, Any] = {}
        self._actor: Any = None
        self._result: Any = None

    def through_verl(self) -> Metrics:
        from unittest import mock

        import ray
        from verl.trainer import main_ppo
        from verl.utils import device

        if self._job.mode != "colocated":
            backend = OmegaConf.select(self._config, f"{settings.engine_key()}.backend")
            # verl's own engines import only where there is a GPU, which the driver may lack.
            if (module := settings.engine_module(self._config)) or not engines.verl_has_engines():
                engines.find_engine(backend, module)
        if hasattr(device, "auto_set_device"):
            device.auto_set_device(self._config)
        if probes.takes("verl.trainer.main_ppo:run_ppo", "task_runner_class"):
            main_ppo.run_ppo(self._config, task_runner_class=self)
        else:
            with mock.patch.object(main_ppo, "TaskRunner", self):
                main_ppo.run_ppo(self._config)
        return ray.get(self._result)

    def options(self, runtime_env: dict[str, Any]) -> "_Launch":
        self._runtime_env = runtime_env
        return self

    def remote(self) -> Any:
        return SimpleNamespace(run=SimpleNamespace(remote=self._start))

    def _start(self, config: DictConfig) -> Any:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        pools = pinning.job_pools(config, self._job.mode)
        pinning.check_cluster(pinning.read_pins(config), pools, nodes)
        placement.require_free(sum(pool.nodes * pool.gpus_per_node for pool in pools))
        layout.refuse_second_servers(config)
        config = with_agent_loops(config)
        if self._job.reward_key and self._reward:
            shipping.write(self._job.reward_key, self._reward)
        self._actors_before = set(ray.util.list_named_actors())
        self._pools_before, self._gpus_before = _pool_names(), _free_gpus()
        runtime_env = {**self._runtime_env, **self._engine_import(config)}
        self._actor = ray.remote(Runner).options(num_cpus=1, runtime_env=runtime_env or None).remote()
        self._result = self._actor.run.remote(config, self._job)
        return self._result

    def _engine_import(self, config: DictConfig) -> dict[str, Any]:
        """0.7.1 has engines but no setting that loads one. Workers inherit the runner's variables."""
        import ray

        node = OmegaConf.select(config, "actor_rollout_ref.rollout.checkpoint_engine")
        module = settings.engine_module(config)
        if self._job.mode == "colocated" or not module or node is None or "custom_backend_module" in node:
            return {}
        name = "VERL_USE_EXTERNAL_MODULES"
        already = ray.get_runtime_context().runtime_env.get("env_vars", {}).get(name, os.environ.get(name))
        return {"env_vars": {name: f"{already},{module}" if already else module}}

    def stop(self, seconds: float | None) -> None:
        """Let the actor call on_exception and give back its lock. Killing it would do neither."""
        import ray

        if self._result is not None:
            shipping.write(self._job.stop_key, b"stop")
            ray.wait([self._result], timeout=seconds)

    def clear_up(self) -> None:
        """The job's actors end with the runner, but its pools would last as long as this process."""
        import ray

        if self._actor is None or not ray.is_initialized():
            return
        placement.kill([self._actor])
        for name in _pool_names() - self._pools_before:
            ray.util.remove_placement_group(ray.util.get_placement_group(name))
        # The next job needs these names, and verl trusts Ray's count of GPUs, which lags.
        deadline = time.monotonic() + placement.RELEASE_SECONDS
        while time.monotonic() < deadline and (
            set(ray.util.list_named_actors()) - self._actors_before or _free_gpus() < self._gpus_before
        ):
            time.sleep(0.05)


def _pool_names() -> set[str]:
    """The placement groups that verl holds for this Ray job."""
    import ray

    job = ray.get_runtime_context().get_job_id()
    return {
        group["name"]
        for key, group in ray.util.placement_group_table().items()
        if key.endswith(job) and group["state"] != "REMOVED" and "verl_group_" in group["name"]
    }


def _free_gpus() -> float:
    import ray

    free = ray.available_resources()
    return free.get("GPU", 0) + free.get("NPU", 0)
