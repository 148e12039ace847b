"""SeparateRayPPOTrainer for the releases that lack it: their algorithms, in the stages of verl 0.7.1."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np
from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm
from verl import DataProto
from verl.experimental.dataset.sampler import AbstractCurriculumSampler
from verl.trainer.ppo import metric_utils
from verl.trainer.ppo.core_algos import AdvantageEstimator, agg_loss
from verl.trainer.ppo.ray_trainer import apply_kl_penalty, compute_advantage, compute_response_mask
from verl.trainer.ppo.utils import Role
from verl.utils import tracking
from verl.utils.checkpoint.checkpoint_manager import should_save_ckpt_esi
from verl.utils.debug import marked_timer
from verl.utils.debug.metrics import calculate_debug_metrics
from verl.utils.metric import reduce_metrics

from verl_compat.installed import choices
from verl_compat.reward import legacy
from verl_compat.trainer.loops.backport import set_up
from verl_compat.trainer.loops.backport.set_up import SetUp
from verl_compat.trainer.loops.backport.workers import detached

if TYPE_CHECKING:
    from ray.actor import ActorClass
    from torch import Tensor

    from verl_compat.trainer.base import Metrics


class SeparateRayPPOTrainer(SetUp):
    """Trains on one set of GPUs and samples on another. It takes RayPPOTrainer's arguments."""

    def __init__(self, config: DictConfig, tokenizer: object, *args: object, **kwargs: object) -> None:
        super().__init__(config, tokenizer, *args, **kwargs)
        actor = detached(self.role_worker_mapping[Role.ActorRollout])
        self.role_worker_mapping: dict[Role, ActorClass] = {**self.role_worker_mapping, Role.ActorRollout: actor}
        # verl's class scores by the config alone, so a portable caller passes no function.
        self.reward_fn: object = self.reward_fn or legacy.manager(config, tokenizer)
        self.val_reward_fn: object = self.val_reward_fn or legacy.manager(config, tokenizer, validation=True)
        self.global_steps = self.epoch = 0
        self.max_steps_duration = 0.0
        self.is_last_step = False
        self.prev_step_profile = self.curr_step_profile = self.next_step_profile = False
        self.last_val_metrics: Metrics = {}
        self._reset_step()

    def _reset_step(self) -> None:
        self.metrics: Metrics = {"training/global_step": self.global_steps, "training/epoch": self.epoch}
        self.timing_raw: dict[str, float] = {}
        self.reward_tensor: Tensor | None = None
        self.reward_extra_infos_dict: dict[str, object] = {}

    def fit(self) -> None:
        trainer = self.config.trainer
        self.logger = tracking.Tracking(
            trainer.project_name,
            trainer.experiment_name,
            trainer.logger,
            OmegaConf.to_container(self.config, resolve=True),
        )
        self.global_steps = 0
        self._load_checkpoint()
        self.checkpoint_manager.update_weights(self.global_steps)
        if trainer.val_before_train:
            self.logger.log(data=self._validate(), step=self.global_steps)
            if trainer.get("val_only"):
                return

        first_epoch = self.global_steps // len(self.train_dataloader)
        self.progress_bar = tqdm(total=self.total_training_steps, initial=self.global_steps, desc="Training Progress")
        self.global_steps += 1
        self.curr_step_profile = self._profiles(self.global_steps)
        for epoch in range(first_epoch, trainer.total_epochs):
            self.epoch = epoch
            for batch_dict in self.train_dataloader:
                self.fit_step(batch_dict)
                if self.is_last_step:
                    return

    def fit_step(self, batch_dict: object = None) -> None:
        self._reset_step()
        self._fit_prepare_step()
        self._fit_start_profile()
        with self._timed("step"):
            batch = self._fit_get_batch(batch_dict)
            for stage in (
                self._fit_generate,
                self._fit_compute_reward,
                self._fit_compute_log_prob,
                self._fit_compute_ref_log_prob,
                self._fit_compute_critic,
                self._fit_compute_advantage,
                self._fit_update_critic,
                self._fit_update_actor,
            ):
                batch = stage(batch)
            self._fit_update_weights()
            self._fit_dump_data(batch)
        self._fit_validate()
        self._fit_save_checkpoint()
        self._fit_stop_profile()
        self._fit_collect_metrics(batch)
        self._fit_torch_memory()
        self._fit_experimental(batch)
        self._fit_postprocess_step()

    def _timed(self, name: str) -> AbstractContextManager[None]:
        return marked_timer(name, self.timing_raw)

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.is_last_step or self.global_steps % every == 0)

    def _profiles(self, step: int) -> bool:
        return step in (self.config.global_profiler.steps or ())

    def _finish_async_saves(self, blocking: bool) -> None:
        if hasattr(self.actor_rollout_wg, "async_calls_finalize_fn_exec"):
            self.actor_rollout_wg.async_calls_finalize_fn_exec(blocking=blocking)

    def _fit_prepare_step(self) -> None:
        self._finish_async_saves(blocking=False)
        self.is_last_step = self.global_steps >= self.total_training_steps

    def _fit_start_profile(self) -> None:
        continued = self.config.global_profiler.profile_continuous_steps and self.prev_step_profile
        with self._timed("start_profile"):
            self._start_profiling(self.curr_step_profile and not continued)

    def _fit_get_batch(self, batch_dict: object) -> DataProto:
        batch = DataProto.from_single_dict(batch_dict)
        batch.meta_info["temperature"] = self.config.actor_rollout_ref.rollout.temperature
        batch.non_tensor_batch["uid"] = np.array([str(uuid4()) for _ in range(len(batch))], dtype=object)
        return batch

    def _fit_generate(self, batch: DataProto) -> DataProto:
        samples = self.config.actor_rollout_ref.rollout.n
        prompts = self._get_gen_batch(batch)
        prompts.meta_info["global_steps"] = self.global_steps
        with self._timed("gen"):
            responses = self.async_rollout_manager.generate_sequences(prompts.repeat(samples, interleave=True))
            self.timing_raw.update(responses.meta_info.pop("timing"))
        if self.config.algorithm.adv_estimator == AdvantageEstimator.REMAX:
            with self._timed("gen_max"):
                prompts.meta_info = {**prompts.meta_info, "do_sample": False}
                baseline = self.async_rollout_manager.generate_sequences(prompts)
                baseline.non_tensor_batch.update(batch.non_tensor_batch)
                scores, _ = self._compute_or_extract_reward(baseline, self.reward_fn)
                batch.batch["reward_baselines"] = scores.sum(dim=-1)

        batch = batch.repeat(samples, interleave=True).union(responses)
        if "response_mask" not in batch.batch:
            batch.batch["response_mask"] = compute_response_mask(batch)
        if self.config.trainer.balance_batch:
            self._balance_batch(batch, metrics=self.metrics)
        batch.meta_info["global_token_num"] = batch.batch["attention_mask"].sum(dim=-1).tolist()
        return batch

    def _fit_compute_reward(self, batch: DataProto) -> DataProto:
        with self._timed("reward"):
            self.reward_tensor, self.reward_extra_infos_dict = self._compute_or_extract_reward(batch, self.reward_fn)
        return batch

    def _fit_compute_log_prob(self, batch: DataProto) -> DataProto:
        if choices.bypasses(self.config):
            set_up.use_rollout_log_probs(self.config, batch)
            return batch
        actor = self.config.actor_rollout_ref.actor
        scale = {"loss_scale_factor": actor.loss_scale_factor} if "loss_scale_factor" in actor else {}
        with self._timed("old_log_prob"):
            output, self.metrics["perf/mfu/actor_infer"] = self._compute_old_log_prob(batch)
            entropy = output.batch.pop("entropys")
            entropy = agg_loss(entropy, batch.batch["response_mask"], actor.loss_agg_mode, **scale)
            self.metrics["actor/entropy"] = entropy.item()
            batch = batch.union(output)
            if "rollout_log_probs" in batch.batch:
                self.metrics.update(calculate_debug_metrics(batch))
        return batch

    def _fit_compute_ref_log_prob(self, batch: DataProto) -> DataProto:
        if not self.use_reference_policy:
            return batch
        with self._timed("ref"):
            return batch.union(self._compute_ref_log_prob(batch))

    def _fit_compute_critic(self, batch: DataProto) -> DataProto:
        if not self.use_critic:
            return batch
        with self._timed("values"):
            return batch.union(self._compute_values(batch))

    def _fit_compute_advantage(self, batch: DataProto) -> DataProto:
        algorithm = self.config.algorithm
        with self._timed("adv"):
            batch.batch["token_level_scores"] = batch.batch["token_level_rewards"] = self.reward_tensor
            for key, values in self.reward_extra_infos_dict.items():
                batch.non_tensor_batch[key] = np.array(values)
            if algorithm.use_kl_in_reward:
                batch, penalty = apply_kl_penalty(batch, self.kl_ctrl_in_reward, algorithm.kl_penalty)
                self.metrics.update(penalty)
            batch, correction = set_up.correct_for_rollout(self, batch)
            self.metrics.update(correction)
            return compute_advantage(
                batch,
                algorithm.adv_estimator,
                gamma=algorithm.gamma,
                lam=algorithm.lam,
                num_repeat=self.config.actor_rollout_ref.rollout.n,
                norm_adv_by_std_in_grpo=algorithm.norm_adv_by_std_in_grpo,
                config=algorithm,
            )

    def _fit_update_critic(self, batch: DataProto) -> DataProto:
        if self.use_critic:
            with self._timed("update_critic"):
                self.metrics.update(reduce_metrics(self._update_critic(batch).meta_info["metrics"]))
        return batch

    def _fit_update_actor(self, batch: DataProto) -> DataProto:
        if self.global_steps >= self.config.trainer.critic_warmup:
            with self._timed("update_actor"):
                self.metrics.update(reduce_metrics(self._update_actor(batch).meta_info["metrics"]))
        return batch

    def _fit_update_weights(self) -> None:
        if self.global_steps >= self.config.trainer.critic_warmup:
            with self._timed("update_weights"):
                self.metrics.update(self.checkpoint_manager.update_weights(self.global_steps))

    def _fit_dump_data(self, batch: DataProto) -> None:
        if folder := self.config.trainer.get("rollout_data_dir"):
            self._log_rollout_data(batch, self.reward_extra_infos_dict, self.timing_raw, folder)

    def _fit_validate(self) -> None:
        if self._is_due(self.config.trainer.test_freq):
            with self._timed("testing"):
                self.last_val_metrics = self._validate()
            self.metrics.update(self.last_val_metrics)

    def _fit_save_checkpoint(self) -> None:
        trainer = self.config.trainer
        expiring = should_save_ckpt_esi(self.max_steps_duration, redundant_time=trainer.esi_redundant_time)
        if self._is_due(trainer.save_freq) or (expiring and trainer.save_freq > 0):
            with self._timed("save_checkpoint"):
                self._save_checkpoint()

    def _fit_stop_profile(self) -> None:
        self.next_step_profile = self._profiles(self.global_steps + 1)
        continues = self.config.global_profiler.profile_continuous_steps and self.next_step_profile
        with self._timed("stop_profile"):
            self._stop_profiling(self.curr_step_profile and not continues)
        self.prev_step_profile, self.curr_step_profile = self.curr_step_profile, self.next_step_profile

    def _fit_collect_metrics(self, batch: DataProto) -> None:
        gpus = self.resource_pool_manager.get_n_gpus()
        self.metrics.update(metric_utils.compute_data_metrics(batch, self.use_critic))
        self.metrics.update(metric_utils.compute_timing_metrics(batch, self.timing_raw))
        self.metrics.update(metric_utils.compute_throughout_metrics(batch, self.timing_raw, gpus))

    def _fit_torch_memory(self) -> None:
        if OmegaConf.select(self.config, "actor_rollout_ref.actor.profiler.tool") == "torch_memory":
            step = f"step{self.global_steps}"
            self.actor_rollout_wg.dump_memory_snapshot(tag=f"post_update_{step}", sub_dir=step)

    def _fit_experimental(self, batch: DataProto) -> None:
        if isinstance(self.train_dataloader.sampler, AbstractCurriculumSampler):
            self.train_dataloader.sampler.update(batch=batch)
        if hasattr(self.train_dataset, "on_batch_end"):
            self.train_dataset.on_batch_end(batch=batch)

    def _fit_postprocess_step(self) -> None:
        self.max_steps_duration = max(self.max_steps_duration, self.timing_raw["step"])
        self.logger.log(data=self.metrics, step=self.global_steps)
        self.progress_bar.update(1)
        self.global_steps += 1
        if self.is_last_step:
            self._finish_async_saves(blocking=True)
            self.progress_bar.close()
