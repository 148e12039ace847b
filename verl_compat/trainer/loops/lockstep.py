"""Hooks for the trainers that sample, train and sync in turn: RayPPOTrainer, its separate form, and v1."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from verl.utils.tracking import Tracking

from verl_compat.checkpoints import place_in_data
from verl_compat.installed import traits
from verl_compat.trainer.base import Finished
from verl_compat.trainer.loops import parts, refilling
from verl_compat.trainer.loops.learning import Learning
from verl_compat.workers import groups

if TYPE_CHECKING:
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
        with groups.fixing_new_groups(self.config):
            self.init_workers()
        self._patch_workers()
        session.end_init()
        self._watch_sampling()
        self._watch_weight_sync()
        self._watch_logging()
        with parts.closing_tracker(self):
            try:
                self.fit()
            except Finished:
                self._finish_writing()
                return
            self._settle_weights()

    def _patch_workers(self) -> None:
        groups.send_merged_lora(self.actor_rollout_wg, self.config, own_gpus=self.rollout_on_own_gpus)
        parts.fix_reward_model(self)
        self._prepare_learning(self.actor_rollout_wg)
        if self.config.algorithm.adv_estimator == "remax" and not traits.GREEDY_ROWS and self.async_rollout_mode:
            parts.fix_baseline(self)

    def _watch_sampling(self) -> None:
        sampler = self.async_rollout_manager if self.async_rollout_mode else self.actor_rollout_wg
        generate, algorithm = sampler.generate_sequences, self.session.algorithm

        def generate_and_score(prompts: Any, *args: Any, **kwargs: Any) -> Any:
            columns = dict(prompts.non_tensor_batch)
            responses = generate(prompts, *args, **kwargs)
            if self.session.sample_due and algorithm.reads_batch:
                # verl keeps only some of the dataset's columns in the step's batch.
                for name in columns.keys() - self._prompts.non_tensor_batch.keys():
                    responses.non_tensor_batch.setdefault(name, columns[name])
            if algorithm.batch_reward:
                parts.score_responses(algorithm.batch_reward, columns, responses)
            return responses

        def generate_with_hooks(prompts: Any, *args: Any, **kwargs: Any) -> Any:
            # Validation and ReMax's baseline generate too.
            if not self.session.sample_due:
                return generate_and_score(prompts, *args, **kwargs)
            self.session.begin_sample(self.rollout_on_own_gpus)
            if algorithm.group_filter:
                responses = refilling.sample_full_batch(self, self.session, self._prompts, prompts, generate_and_score)
            else:
                responses = generate_and_score(prompts, *args, **kwargs)
            self.session.end_sample()
            return responses

        sampler.generate_sequences = generate_with_hooks

    def _get_gen_batch(self, batch: Any) -> Any:
        self._prompts = batch
        return super()._get_gen_batch(batch)

    def _watch_weight_sync(self) -> None:
        if (manager := getattr(self, "checkpoint_manager", None)) is None:
            return
        update: Callable[..., Any] = manager.update_weights

        def update_with_hooks(*args: Any, **kwargs: Any) -> Any:
            # verl also calls this just to wake a rollout that it put to sleep.
            if not self.session.sync_due:
                return update(*args, **kwargs)
            with self.session.updating_weights():
                return update(*args, **kwargs)

        manager.update_weights = update_with_hooks

    def _watch_logging(self) -> None:
        """A step's metrics exist only as a local of `fit`, which makes its own tracker. The process is ours."""
        log = Tracking.log

        def log_and_end_step(tracker: Any, data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            if self.session.step is None or "training/global_step" not in data:
                log(tracker, data, *args, **kwargs)
                return
            # RayPPOTrainer does not keep it, and it must be finished.
            self.logger: Any = getattr(self, "logger", tracker)
            self._settle_weights()
            self._complete_metrics(data)
            if not self.session.stopping:
                self._save_if_postponed(data)
            self.session.log_and_end_step(data, lambda metrics: log(tracker, metrics, *args, **kwargs), self._end_early)
            if self.session.stopping and self.global_steps < self.total_training_steps:
                raise Finished

        Tracking.log = log_and_end_step

    def _end_early(self) -> dict[str, Any]:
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
        place_in_data.resume(self, super()._load_checkpoint, counts_epochs=True)
        if group_filter := self.session.algorithm.group_filter:
            self.train_dataloader: Any = refilling.EndlessLoader(self.train_dataloader, group_filter.batches_per_round)
        self.session.begin_training()

    def _start_profiling(self, *args: Any, **kwargs: Any) -> None:
        self._settle_weights()
        self.session.begin_step(self.global_steps, self.total_training_steps)
        super()._start_profiling(*args, **kwargs)

    def _validate(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._settle_weights()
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
        self._settle_weights()
        if self._may_save():
            super()._save_checkpoint()

    def _may_save(self) -> bool:
        is_last = self.global_steps >= self.total_training_steps or self.session.stopping
        allowed = self.session.may_save(is_last)
        if allowed or is_last:
            self._saved_step = self.global_steps
        return allowed

    def _save_if_postponed(self, metrics: dict[str, Any]) -> None:
        postponed, self._save_postponed = self._save_postponed, False
        if postponed and self._may_save():
            started = time.perf_counter()
            # Saving needs the GPU memory that the rollout has taken back by now.
            self.checkpoint_manager.sleep_replicas()
            super()._save_checkpoint()
            self.checkpoint_manager.update_weights(self.global_steps)
            metrics["timing_s/save_checkpoint"] = time.perf_counter() - started

    def _settle_weights(self) -> None:
        """Fire the weight hooks where verl has gone past the sync without one."""
        if not self.session.sync_due:
            return
        if getattr(self, "checkpoint_manager", None) is not None:
            # During critic warm-up; 0.7.1 would leave its rollout asleep.
            self.checkpoint_manager.update_weights(self.global_steps)
            return
        # Up to 0.7.0 the weights travel when the rollout wakes to generate.
        with self.session.updating_weights():
            if self.async_rollout_mode and not self.config.actor_rollout_ref.rollout.free_cache_engine:
                # 0.6 then never wakes it, and would sample from the first weights for ever.
                self.async_rollout_manager.wake_up()
                self.async_rollout_manager.sleep()
