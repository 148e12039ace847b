"""The class that users subclass to hook into training."""

from collections.abc import Awaitable, Mapping
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any, Literal

from omegaconf import DictConfig

Mode = Literal["colocated", "separate", "fully_async"]
Metrics = dict[str, Any]
Done = Awaitable[None] | None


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

    def keep_group(self, group: Any) -> Awaitable[bool] | bool:
        """Gets one prompt's scored replies as a DataProto. `False` drops them, and more prompts are sampled."""
        return True

    def on_sample_end(self) -> Done:
        """The responses are in, and training on them follows."""
        return None

    def on_batch(self, step: int, batch: Any) -> Done:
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
