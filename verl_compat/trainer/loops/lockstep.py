"""Hooks for the trainers that sample, train and sync in turn: RayPPOTrainer, its separate form, and v1."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from verl_compat.installed import traits
from verl_compat.installed.patching import patch
from verl_compat.trainer.base import Finished
from verl_compat.trainer.loops import parts, refilling
from verl_compat.trainer.loops.learning import Learning
from verl_compat.workers import groups

if TYPE_CHECKING:
    from verl_compat.installed.protocols import Batch, Original
    from verl_compat.trainer.base import Metrics
    from verl_compat.trainer.session import Session


class Lockstep(Learning):
    """Goes before verl's trainer in the bases. Their `fit` is one block, so this wraps what it calls."""

    rollout_on_own_gpus = False
    _save_postponed = False
    # The last steps that validated, and that saved or were asked to as a last step.
    _validated_step = _saved_step = -1

    def train(self, session: Session) -> None:
        self.session = session
        session.begin_init(self)
        self.init_workers()
        self._patch_workers()
        session.end_init()
        self._watch_sampling()
        if (manager := getattr(self, "checkpoint_manager", None)) is not None:
            _sync_with_hooks.on(manager, session)
        _log_and_end_step.apply(self)
        with parts.closing_tracker(self):
            try:
                self.fit()
            except Finished:
                self._finish_writing()
                return
            self._sync_if_due()

    def _patch_workers(self) -> None:
        groups.send_merged_lora(self.actor_rollout_wg, self.config, own_gpus=self.rollout_on_own_gpus)
        parts.prepare_scoring(self)
        self._prepare_learning(self.actor_rollout_wg)
        if self.config.algorithm.adv_estimator == "remax" and not traits.GREEDY_ROWS and self.async_rollout_mode:
            parts.use_greedy_baseline(self)

    def _watch_sampling(self) -> None:
        _sample_with_hooks.on(self.async_rollout_manager if self.async_rollout_mode else self.actor_rollout_wg, self)

    def _get_gen_batch(self, batch: Batch) -> Batch:
        self._prompts = batch
        return super()._get_gen_batch(batch)

    def _end_early(self) -> Metrics:
        trainer, metrics = self.config.trainer, {}
        if trainer.test_freq > 0 and self._validated_step != self.global_steps:
            metrics.update(self._validate())
        if trainer.save_freq > 0 and self._saved_step != self.global_steps:
            if self._saves_between_syncs:
                self._save_postponed = True
                self._save_if_postponed(metrics)
            else:
                self._save_checkpoint()
        return metrics

    def _finish_writing(self) -> None:
        """What `fit` does as it returns."""
        if hasattr(self.actor_rollout_wg, "async_calls_finalize_fn_exec"):
            self.actor_rollout_wg.async_calls_finalize_fn_exec(blocking=True)
        if hasattr(self, "_dump_executor"):
            self._shutdown_dump_executor()

    def _load_checkpoint(self) -> None:
        refilling.resume(self, self.session, super()._load_checkpoint, counts_epochs=True)
        self.session.begin_training()

    def _start_profiling(self, *args: object, **kwargs: object) -> None:
        self._sync_if_due()
        self.session.begin_step(self.global_steps, self.total_training_steps)
        super()._start_profiling(*args, **kwargs)

    def _validate(self, *args: object, **kwargs: object) -> Metrics:
        self._sync_if_due()
        with self.session.validating(self.rollout_on_own_gpus and not getattr(self, "use_rm", False)) as metrics:
            metrics.update(super()._validate(*args, **kwargs))
        self._validated_step = self.global_steps
        return metrics

    @property
    def _saves_between_syncs(self) -> bool:
        """From 0.7.1 verl saves while the rollout sleeps: after the update, and before it syncs and validates."""
        return getattr(self, "checkpoint_manager", None) is not None and not self.rollout_on_own_gpus

    def _save_checkpoint(self) -> None:
        if self._saves_between_syncs and self.session.sync_due:
            # The hook is promised a turn after the sync and the validation.
            self._save_postponed = self.session.can_veto_saves
            if not self._save_postponed and self._may_save():
                super()._save_checkpoint()
            return
        self._sync_if_due()
        if self._may_save():
            super()._save_checkpoint()

    def _may_save(self) -> bool:
        is_last = self.global_steps >= self.total_training_steps or self.session.stopping
        allowed = self.session.may_save(is_last)
        if allowed or is_last:
            self._saved_step = self.global_steps
        return allowed

    def _save_if_postponed(self, metrics: Metrics) -> None:
        postponed, self._save_postponed = self._save_postponed, False
        if postponed and self._may_save():
            started = time.perf_counter()
            # Saving needs the GPU memory that the rollout has taken back by now.
            self.checkpoint_manager.sleep_replicas()
            super()._save_checkpoint()
            self.checkpoint_manager.update_weights(self.global_steps)
            metrics["timing_s/save_checkpoint"] = time.perf_counter() - started

    def _sync_if_due(self) -> None:
        """Fire the weight hooks where verl has gone past the sync without one."""
        if not self.session.sync_due:
            return
        if getattr(self, "checkpoint_manager", None) is not None:
            # During critic warm-up; 0.7.1 would leave its rollout asleep.
            self.checkpoint_manager.update_weights(self.global_steps)
            return
        # Up to 0.7.0 the weights are sent when the rollout wakes to generate.
        with self.session.updating_weights():
            if self.async_rollout_mode and not self.config.actor_rollout_ref.rollout.free_cache_engine:
                # 0.6 then never wakes it, and would sample from the first weights for ever.
                self.async_rollout_manager.wake_up()
                self.async_rollout_manager.sleep()


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopManager.generate_sequences")
def _sample_with_hooks(
    trainer: Lockstep, generate: Original, prompts: Batch, *args: object, **options: object
) -> Batch:
    """`fit` is one block, so the sample hooks, the filter and the batch reward go around this call."""
    session, algorithm = trainer.session, trainer.session.algorithm

    def generate_and_score(requests: Batch) -> Batch:
        columns = dict(requests.non_tensor_batch)
        responses = generate(requests, *args, **options)
        if session.sample_due and algorithm.reads_batch:
            # verl keeps only some of the dataset's columns in the step's batch.
            for name in columns.keys() - trainer._prompts.non_tensor_batch.keys():
                responses.non_tensor_batch.setdefault(name, columns[name])
        if algorithm.batch_reward:
            parts.score_responses(algorithm.batch_reward, columns, responses)
        return responses

    # Validation and ReMax's baseline generate too.
    if not session.sample_due:
        return generate_and_score(prompts)
    session.begin_sample(trainer.rollout_on_own_gpus)
    if algorithm.group_filter:
        responses = refilling.sample_full_batch(trainer, session, trainer._prompts, prompts, generate_and_score)
    else:
        responses = generate_and_score(prompts)
    session.end_sample()
    return responses


@patch("verl.checkpoint_engine.base:CheckpointEngineManager.update_weights")
def _sync_with_hooks(session: Session, update: Original, *args: object, **options: object) -> object:
    """The weight hooks fire around this call."""
    # verl also calls this just to wake a rollout that it put to sleep.
    with session.updating_weights() if session.sync_due else nullcontext():
        return update(*args, **options)


@patch("verl.utils.tracking:Tracking.log")
def _log_and_end_step(trainer: Lockstep, log: Any, data: Metrics, *args: object, **options: object) -> None:
    """A step's metrics exist only as a local variable of `fit`, which makes its own tracker."""
    session = trainer.session
    if session.step is None or "training/global_step" not in data:
        log(data, *args, **options)
        return
    # RayPPOTrainer does not keep its tracker, which must be finished.
    trainer.logger = getattr(trainer, "logger", log.__self__)
    trainer._sync_if_due()
    trainer._complete_metrics(data)
    if not session.stopping:
        trainer._save_if_postponed(data)
    session.log_and_end_step(data, lambda metrics: log(metrics, *args, **options), trainer._end_early)
    if session.stopping and trainer.global_steps < trainer.total_training_steps:
        raise Finished
