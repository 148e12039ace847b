"""The `Trainer` class with its hooks, and trainers by name."""

from __future__ import annotations

import pkgutil
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import entry_points
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

from omegaconf import DictConfig

from verl_compat.adapter_paths import TRAINERS
from verl_compat.errors import ConfigError
from verl_compat.installed.choices import Mode

if TYPE_CHECKING:
    from verl import DataProto


Metrics = dict[str, Any]
Done = Awaitable[None] | None
T = TypeVar("T", bound="type[Trainer]")

_SHIPPED = {
    **TRAINERS,
    # The default of trainer_name in the llm-d fork of verl, where it means no hooks.
    "fully_async": "verl_compat.trainer.base:Trainer",
}
_registered: dict[str, type[Trainer]] = {}


class Trainer:
    """Hooks around verl's own training loop. Each is optional, plain or `async`, and needs no `super()`.

    They are defined here in the order in which they fire, in the Ray actor that holds verl's trainer.
    """

    config: DictConfig
    mode: Mode
    native: Any
    """verl's trainer; set before the first hook."""
    _asked_to_stop = False

    def on_init_workers_begin(self) -> Done:
        """No pool or worker exists yet."""
        return None

    def on_init_workers_end(self) -> Done:
        """The models are loaded and the rollout is up."""
        return None

    def on_train_begin(self) -> Done:
        """The checkpoint, if any, is loaded. The first weight sync and validation follow."""
        return None

    def on_step_begin(self, step: int) -> Done:
        """A step is one training batch, counted from 1."""
        return None

    def on_sample_begin(self) -> Done:
        """The trainer is about to wait for this step's responses."""
        return None

    def keep_group(self, group: DataProto) -> Awaitable[bool] | bool:
        """Gets one prompt's scored responses as a DataProto. `False` drops them, and more prompts are sampled."""
        return True

    def on_sample_end(self) -> Done:
        """The responses are in, and training on them follows."""
        return None

    def on_batch(self, step: int, batch: DataProto) -> Done:
        """The step's DataProto, with its advantages. The update follows, and takes changes to the per-token tensors."""
        return None

    def on_update_weights_begin(self) -> Done:
        """Fires before the first step and after each step's training."""
        return None

    def on_update_weights_end(self, synced: bool) -> Done:
        """`synced` is false when a fully async run keeps the rollout on its older weights."""
        return None

    def on_validate_begin(self) -> Done:
        """Fires only when a validation is due."""
        return None

    def on_validate_end(self, metrics: Metrics) -> Done:
        """`metrics` holds the validation's values."""
        return None

    def on_save_checkpoint(self, force: bool) -> Awaitable[bool | None] | bool | None:
        """A checkpoint is due; return `False` to skip it. `force` is true on the last step."""
        return None

    def on_step_end(self, step: int, metrics: Metrics) -> Done:
        """`metrics` holds this step's values, under verl's names."""
        return None

    def on_train_end(self) -> Done:
        """The last hook of a run that succeeds."""
        return None

    def on_exception(self, point: str, exc: BaseException) -> Done:
        """The last hook of a run that fails, in "init_workers" or "fit". `exc` still reaches the caller."""
        return None

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to this step's metrics, for `on_step_end` and for verl's loggers. Call it from any hook."""
        for name, value in dict(metrics).items():
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            if not isinstance(name, str) or not isinstance(number, Real):
                raise TypeError(f"log takes names with one number each, not {name!r}: {value!r:.80}.")
            vars(self).setdefault("_values_to_log", {})[name] = number

    def stop(self) -> None:
        """End the run after this step, which then saves and validates as a last step does. Call it from any hook."""
        self._asked_to_stop = True

    def gpu_lock(self) -> AbstractContextManager[object]:
        """One turn on the trainer's GPUs, for jobs that share them: nothing touches them outside a turn.

        This is no hook, so a subclass of a locking trainer can override every hook and stay locked.
        """
        return nullcontext()

    def _leave_gpus(self) -> None:
        """For a locking trainer: follows the last turn on every way out, while the workers are still alive."""


def overrides(trainer: type | Trainer, hook: str) -> bool:
    """Some hooks cost time, or change the order of a step, so a run has them only if they are used."""
    method = getattr(trainer, hook, None)
    is_ours = issubclass(trainer, Trainer) if isinstance(trainer, type) else True
    return is_ours and getattr(method, "__func__", method) is not getattr(Trainer, hook)


def register_trainer(name: str) -> Callable[[T], T]:
    """Class decorator that lets `async_training.trainer_name=<name>` select a `Trainer` subclass."""
    if not isinstance(name, str):
        raise TypeError('register_trainer takes a name: write @register_trainer("mine").')

    def register(cls: T) -> T:
        _require_trainer(name, cls)
        taken = _dotted(_registered[name]) if name in _registered else _SHIPPED.get(name)
        # Running a notebook cell or reloading a module defines the same class again.
        if taken is not None and taken != _dotted(cls) and (name in _registered or not _ours(cls)):
            raise ConfigError(f"The trainer name {name!r} already belongs to {taken}. Choose another name.")
        _registered[name] = cls
        return cls

    return register


def find_trainer(name: str) -> type[Trainer]:
    if name in _registered:
        return _registered[name]
    paths = {point.name: point.value for point in entry_points(group="verl_compat.trainers")} | _SHIPPED
    if name not in paths:
        raise ConfigError(
            f"No trainer is named {name!r}. Known trainers: {', '.join(sorted({*paths, *_registered}))}. "
            "Import the module that calls register_trainer before calling run."
        )
    return _require_trainer(name, pkgutil.resolve_name(paths[name]))


def _require_trainer(name: str, cls: object) -> type[Trainer]:
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise TypeError(f"The trainer {name!r} must be a subclass of verl_compat.Trainer, not {cls!r}.")
    return cls


def _dotted(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _ours(cls: type) -> bool:
    return cls.__module__.startswith("verl_compat_adapters.")


class Finished(Exception):
    """Leaves verl's loop where it would go past the last step."""
