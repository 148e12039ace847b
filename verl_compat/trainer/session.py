"""One run's hooks and GPU lock. Each of verl's loops reports its progress here, so all fire alike."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from verl_compat._background import BackgroundLoop
from verl_compat.agent_loop import tool_loop
from verl_compat.errors import AlgorithmError
from verl_compat.installed.patching import patch
from verl_compat.trainer.algorithm import Algorithm
from verl_compat.trainer.base import Finished, Metrics, Trainer, overrides
from verl_compat.trainer.curves import Curve, plain

if TYPE_CHECKING:
    from verl_compat.installed.protocols import Batch, Original, VerlTrainer

logger = logging.getLogger(__name__)


class Session:
    algorithm: Algorithm

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.last_metrics: Metrics = {}
        self.curve = Curve(None)
        self.step: int | None = None
        self.sample_due = False
        self.sync_due = False
        self._point = "init_workers"
        self._turn: ExitStack | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Everything from building verl's trainer to its last step happens in here."""
        try:
            with suppress(Finished):
                yield
            self._call("on_train_end")
            self.last_metrics.update(self._take_logged())
            self.curve.add(self.last_metrics)
            self.give_back_gpus()
        except BaseException as error:
            with ExitStack() as stack:
                stack.enter_context(_only_logged("Giving back the GPU lock"))
                stack.callback(self.give_back_gpus)
                with _only_logged("on_exception"):
                    self._call("on_exception", self._point, error)
            raise
        finally:
            self.trainer._leave_gpus()

    def take_gpus(self) -> None:
        if self._turn is None:
            turn = ExitStack()
            turn.enter_context(self.trainer.gpu_lock())
            self._turn = turn

    def give_back_gpus(self) -> None:
        turn, self._turn = self._turn, None
        if turn is not None:
            turn.close()

    @contextmanager
    def awaiting_rollout(self, on_own_gpus: bool) -> Iterator[None]:
        if on_own_gpus:
            self.give_back_gpus()
        yield
        self.take_gpus()

    def begin_init(self, native: VerlTrainer) -> None:
        self.trainer.native = native
        self.take_gpus()
        self._call("on_init_workers_begin")

    def end_init(self) -> None:
        self._call("on_init_workers_end")
        self._point = "fit"

    def begin_training(self) -> None:
        self._call("on_train_begin")
        self.sync_due = True

    def begin_step(self, step: int, last_step: int) -> None:
        # Most of verl's loops train once more when they resume a finished run.
        if step > last_step or self.stopping:
            raise Finished
        if self.trainer.mode == "colocated":
            # Such a job never waits for other GPUs, so this is the only chance for a job that is waiting.
            self.give_back_gpus()
            self.take_gpus()
        self.step, self.sample_due, self.sync_due = step, True, True
        self._call("on_step_begin", step)

    def begin_sample(self, on_own_gpus: bool) -> None:
        self._call("on_sample_begin")
        if on_own_gpus:
            self.give_back_gpus()

    def end_sample(self) -> None:
        if self.sample_due:
            self.sample_due = False
            self.take_gpus()
            self._call("on_sample_end")

    def fill(self, sample: Callable[[int], Batch], batches_per_epoch: int) -> set[str]:
        """Has `sample` score so many prompts' responses, until enough groups are kept. Returns their uids."""
        assert self.algorithm.group_filter is not None
        kept, metrics = self.algorithm.group_filter.fill(sample, self._keeps, batches_per_epoch)
        Trainer.log(self.trainer, metrics)
        return kept

    def _keeps(self, group: Batch) -> bool:
        group.batch["token_level_scores"] = group.batch["rm_scores"]
        answer = self._call("keep_group", group)
        answer = answer.item() if getattr(answer, "ndim", None) == 0 else answer
        if not isinstance(answer, int):
            name = type(self.trainer).__qualname__
            raise AlgorithmError(f"{name}.keep_group returned {answer!r:.80}. It must return True or False.")
        return bool(answer)

    @property
    def wants_batch(self) -> bool:
        algorithm = self.algorithm
        is_read = algorithm.advantage or algorithm.has_tools or overrides(self.trainer, "on_batch")
        return bool(is_read) or algorithm.data.curriculum is not None

    def learn_from(self, batch: Batch) -> None:
        """Between the scores and the update. The batch has verl's advantages, unless the user's take their place."""
        if self.algorithm.has_tools:
            Trainer.log(self.trainer, tool_loop.metrics(batch.non_tensor_batch))
        if advantage := self.algorithm.advantage:
            Trainer.log(self.trainer, advantage(batch))
        self.show_batch(batch)
        if (curriculum := self.algorithm.data.curriculum) is not None:
            curriculum.update(batch)

    def show_batch(self, batch: Batch) -> None:
        self._call("on_batch", self.step, batch)

    @contextmanager
    def updating_weights(self, synced: bool = True) -> Iterator[None]:
        self.sync_due = False
        self._call("on_update_weights_begin")
        yield
        self._call("on_update_weights_end", synced)

    @contextmanager
    def validating(self, on_own_gpus: bool) -> Iterator[Metrics]:
        """The caller fills in the metrics."""
        metrics: Metrics = {}
        self._call("on_validate_begin")
        with self.awaiting_rollout(on_own_gpus):
            yield metrics
        self._call("on_validate_end", plain(metrics))
        if self.step is None and not self.stopping:
            # All that a run with trainer.val_only has to return.
            self.last_metrics = plain(metrics)
            self.curve.add(metrics)

    @property
    def can_veto_saves(self) -> bool:
        return overrides(self.trainer, "on_save_checkpoint")

    def may_save(self, force: bool) -> bool:
        answer = self._call("on_save_checkpoint", force)
        # A comparison of NumPy numbers gives a false that is not False.
        return answer is None or bool(answer)

    @property
    def stopping(self) -> bool:
        return self.trainer._asked_to_stop

    def log_and_end_step(
        self, metrics: Metrics, log: Callable[[Metrics], None], finish: Callable[[], Mapping[str, Any]]
    ) -> None:
        """`finish` does what a last step would and this one has not, and returns the metrics of that."""
        if stopped_in_time := self.stopping:
            metrics.update(finish())
        metrics.update(self._take_logged())
        log(plain(metrics))
        self.end_step(metrics)
        late = plain(finish()) if self.stopping and not stopped_in_time else {}
        if late := {**late, **self._take_logged()}:
            log(late)
            self.last_metrics.update(late)

    def _take_logged(self) -> Metrics:
        return vars(self.trainer).pop("_values_to_log", {})

    def end_step(self, metrics: Mapping[str, Any]) -> None:
        step, self.step = self.step, None
        self.last_metrics = plain(metrics)
        self.curve.add(metrics, step)
        self._call("on_step_end", step, dict(self.last_metrics))

    def _call(self, hook: str, *args: object) -> Any:
        with _outside_event_loop():
            result = getattr(self.trainer, hook)(*args)
        return self._hook_loop.run(result) if inspect.isawaitable(result) else result

    @cached_property
    def _hook_loop(self) -> BackgroundLoop:
        return BackgroundLoop()


@contextmanager
def _outside_event_loop() -> Iterator[None]:
    """Only the fully async loop is a coroutine. A plain hook may call asyncio.run there as in other modes."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)


@contextmanager
def _only_logged(action: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("%s failed while the run was already failing.", action)


@patch("verl.utils.tracking:Tracking.log")
def log_plain_values(log: Original, data: Mapping[str, Any], *args: object, **options: object) -> None:
    """The file logger fails on the NumPy integers of a validation, and the console leaves tensors out."""
    log(plain(data), *args, **options)
