"""`run`: checks a job, starts its actor through verl's own launcher, and clears up after it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from verl_compat.adapter_paths import job_variables
from verl_compat.agent_loop import tool_loop, with_agent_loops
from verl_compat.checkpoints import resuming
from verl_compat.cluster import pinning, placement, pools, shipping, shutdown
from verl_compat.cluster.watch import save_seconds
from verl_compat.errors import ConfigError, VerlCompatError
from verl_compat.installed import lookup
from verl_compat.installed.choices import Mode
from verl_compat.installed.detection import detect
from verl_compat.job_config import modes
from verl_compat.job_config.algorithm import Given
from verl_compat.trainer import launcher
from verl_compat.trainer.algorithm import Algorithm
from verl_compat.trainer.base import Metrics, Trainer, find_trainer, overrides
from verl_compat.trainer.runner import Orders, Reinforcement, Runner, Work
from verl_compat.weight_sync import engines

if TYPE_CHECKING:
    from ray import ObjectRef
    from verl import DataProto

Tools = Sequence[Callable[..., object]]
#: For the clean-up, after a save that is under way.
GRACE_SECONDS = 15

logger = logging.getLogger(__name__)


def run(
    config: DictConfig,
    trainer: type | Trainer | str | None = None,
    mode: Mode = "colocated",
    *,
    reward: Callable[..., object] | None = None,
    batch_reward: Callable[[DataProto], object] | None = None,
    train_dataset: object = None,
    val_dataset: object = None,
    sampler: object = None,
    tools: Sequence[Callable[..., object]] = (),
) -> Metrics:
    """Train with verl's own loop, and return the last step's metrics. `config` is left as it is.

    `trainer` is a `Trainer` subclass, instance or registered name, by default `async_training.trainer_name`.
    In separate mode it may also be a subclass of `SeparateRayPPOTrainer`.
    `reward` takes the place of the config's custom reward function, and has the same signature.
    `batch_reward` takes a step's whole batch, and returns a score for each response.
    `train_dataset` and `val_dataset` take the place of the config's files: each is a list of dicts, a Hugging Face
    `Dataset` or a torch one. `sampler` gives the order of the training rows. See docs/algorithms.md.
    The model may call `tools`, which are functions. See docs/agents.md.
    """
    detect()
    chosen = choose(trainer, config, mode)
    given = Given(
        keep_group=overrides(chosen, "keep_group"),
        batch_reward=batch_reward is not None,
        train_dataset=train_dataset is not None,
        val_dataset=val_dataset is not None,
        sampler=sampler is not None,
    )
    asked_for, config = config, modes.for_mode(tool_loop.choose(config, tools), mode, given)
    data = {"train_dataset": train_dataset, "val_dataset": val_dataset, "sampler": sampler}
    algorithm = Algorithm(config, mode, chosen, reward=reward, batch_reward=batch_reward, **data)
    resuming.check(config)
    with shipping.slot() as reward_key:
        work = Reinforcement(algorithm, reward_key)
        return start(config, chosen, mode, work, has_backend=engines.names_backend(asked_for), tools=tools)


def start(
    config: DictConfig, chosen: type | Trainer, mode: Mode, work: Work, *, has_backend: bool = False, tools: Tools = ()
) -> Metrics:
    """Do `work` in the job's actor, and end all that it started. `config` is settled."""
    from ray.exceptions import RayTaskError

    pinning.check_names(pinning.read_pins(config), pools.job_pools(config, mode))
    with shutdown.clean_up() as stack:
        orders = Orders(
            mode=mode,
            trainer=shipping.pickled(chosen),
            variables=job_variables(),
            stop_key=stack.enter_context(shipping.slot()),
            work=work,
        )
        locks = getattr(chosen if isinstance(chosen, type) else type(chosen), "gpu_lock", Trainer.gpu_lock)
        yields_gpus = locks is not Trainer.gpu_lock
        launch = _Launch(orders, stack, tools, has_backend=has_backend, yields_gpus=yields_gpus)
        try:
            return launch.through_verl(config)
        except (KeyboardInterrupt, SystemExit) as stop:
            # SystemExit ends a program without a word.
            logger.warning("Ending the job after %s.", "SIGTERM" if isinstance(stop, SystemExit) else "Ctrl-C")
            launch.stop(None if yields_gpus else save_seconds(config) + GRACE_SECONDS)
            raise
        except RayTaskError as error:
            if isinstance(error.cause, VerlCompatError):
                raise error.cause from None
            raise


def choose(trainer: type | Trainer | str | None, config: DictConfig, mode: Mode) -> type | Trainer:
    # What is no config is refused as it is settled.
    name = OmegaConf.select(config, "async_training.trainer_name") if OmegaConf.is_dict(config) else None
    named = find_trainer(name) if name else Trainer
    if isinstance(trainer, str):
        trainer = find_trainer(trainer)
    if trainer is None:
        return named
    cls = trainer if isinstance(trainer, type) else type(trainer)
    if not issubclass(cls, Trainer):
        if not (mode == "separate" and trainer is cls and issubclass(cls, lookup.load_stable("SeparateRayPPOTrainer"))):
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
    """Keeps hold of the job's actor, and has `cleanup` end all that the job started."""

    def __init__(
        self, orders: Orders, cleanup: ExitStack, tools: Tools, *, has_backend: bool, yields_gpus: bool
    ) -> None:
        self._orders, self._cleanup, self._tools = orders, cleanup, tools
        self._has_backend, self._yields_gpus = has_backend, yields_gpus
        self._result: ObjectRef | None = None

    def through_verl(self, config: DictConfig) -> Metrics:
        import ray

        if self._orders.mode != "colocated":
            engines.check_backend(config)
        launcher.launch(config, self._start)
        return ray.get(self._result)

    def _start(self, config: DictConfig, runtime_env: dict[str, object]) -> ObjectRef:
        import ray

        self._cleanup.enter_context(shutdown.exiting_on_sigterm())
        needed = pools.job_pools(config, self._orders.mode)
        pinning.require_pools(pinning.read_pins(config), needed)
        self._cleanup.enter_context(placement.holding_nodes(sum(pool.gpus for pool in needed)))
        pools.check_cluster(config)
        if self._orders.mode != "colocated" and not self._has_backend:
            engines.choose_for_nodes(config, yields_gpus=self._yields_gpus)
        config = with_agent_loops(config, self._tools)
        # The job's actors end with the runner, but its pools would last as long as this process.
        self._cleanup.callback(placement.wait_for_names, set(ray.util.list_named_actors()))
        earlier = placement.group_names()
        self._cleanup.callback(lambda: placement.remove_groups(placement.new_groups(earlier)))
        # The job's workers inherit the runner's variables.
        if self._orders.mode != "colocated" and (variables := engines.loading_variables(config)):
            runtime_env = {**runtime_env, "env_vars": variables}
        actor = ray.remote(Runner).options(num_cpus=1, runtime_env=runtime_env or None).remote()
        self._cleanup.callback(placement.kill, [actor])
        self._orders.work.move_to_object_store()
        self._result = actor.run.remote(config, self._orders)
        return self._result

    def stop(self, seconds: float | None) -> None:
        """Let the actor call on_exception and give back its lock. Killing it would do neither."""
        import ray

        if self._result is not None:
            shipping.write(self._orders.stop_key, b"stop")
            ray.wait([self._result], timeout=seconds)
