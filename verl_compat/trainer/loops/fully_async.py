"""verl's fully async trainer. It runs in the runner's own actor, like the other modes' trainers."""

from __future__ import annotations

import asyncio
import inspect
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from omegaconf import DictConfig
from verl.experimental.fully_async_policy.fully_async_trainer import FullyAsyncTrainer, TrainingStopException
from verl.experimental.fully_async_policy.message_queue import MessageQueue, MessageQueueClient
from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer
from verl.utils.debug import marked_timer

from verl_compat.checkpoints.resuming import STEP_FILE
from verl_compat.cluster import shipping
from verl_compat.errors import ConfigError, VerlCompatError
from verl_compat.installed import choices, traits
from verl_compat.installed.patching import patch
from verl_compat.trainer.base import Finished
from verl_compat.trainer.loops import parts
from verl_compat.trainer.loops.learning import Learning
from verl_compat.trainer.loops.rollouter import Rollouter
from verl_compat.trainer.loops.wiring import EngineRoles
from verl_compat.workers import groups, patches, roles

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    from verl_compat.installed.protocols import Batch, Original
    from verl_compat.trainer.base import Metrics
    from verl_compat.trainer.session import Session


class AsyncTrainer(Learning, EngineRoles, FullyAsyncTrainer.__ray_actor_class__):
    last_step: int
    current_param_version: int
    local_trigger_step: int

    async def train(self, session: Session, processor: object) -> None:
        self.session = session
        self._validation: Metrics = {}
        options = self.config.async_training
        self._samples_here = bool(options.get("use_dynamic_resource_scheduling"))
        self._validates_here = self._samples_here or options.use_trainer_do_validate

        session.begin_init(self)
        rollouter = self._count_steps(processor)
        await self.init_workers()
        groups.send_merged_lora(self.actor_wg, self.config, own_gpus=True)
        if choices.uses_fsdp(self.config):
            shipping.run_in(self.actor_wg, patches.copy_snapshots, role="actor")
        self._prepare_learning(self.actor_wg)
        with session.awaiting_rollout(on_own_gpus=not self._validates_here):
            self._start_rollouter(rollouter)
        if inspect.isawaitable(connected := self.set_rollouter(rollouter)):
            await connected
        session.end_init()

        await self.load_checkpoint()
        self.global_steps = self._resumed_step()
        ray.get(rollouter.resume_after.remote(self.global_steps))
        session.begin_training()
        await self._fit_update_weights()
        if self.config.trainer.val_before_train:
            await self._fit_validate(val_before_train=True)
            if self.config.trainer.get("val_only"):
                return
        if self.global_steps < self.last_step:
            rollouter.fit.remote()
            self._rollout_outcome = asyncio.wrap_future(rollouter.outcome.remote().future())
            try:
                await self.fit()
            except Finished:
                self.progress_bar.close()

    def _count_steps(self, processor: object) -> ActorHandle:
        """Returns the rollouter, which has read the data and holds no GPU yet."""
        arguments = {"tokenizer": self.tokenizer, "processor": processor, "device_name": self.device_name}
        if traits.ROLLOUTER_TAKES_ROLES:
            manager = roles.create_resource_pool_manager(self.config, [])
            arguments |= {"role_worker_mapping": None, "resource_pool_manager": manager}
        actor_class = ray.remote(num_cpus=1, max_concurrency=100)(Rollouter)
        rollouter = actor_class.remote(self.config, self.session.algorithm, **arguments)
        self.last_step = ray.get(rollouter.limit_steps.remote())
        if self.last_step == 0:
            raise ConfigError(
                f"A step takes {self.required_samples} prompts, but the data, trainer.total_epochs and "
                "rollout.total_rollout_steps allow fewer."
            )
        # Only the data gives this number. verl would set it after the schedulers are built.
        for role in ("actor_rollout_ref.actor", "critic"):
            steps = self.config.trainer.total_training_steps or self.last_step
            choices.put(self.config, f"{role}.optim.total_training_steps", steps)
        return rollouter

    def _start_rollouter(self, rollouter: ActorHandle) -> None:
        if self._validates_here:
            ray.get(rollouter.set_hybrid_worker_group.remote(self.actor_wg))
        ray.get(rollouter.init_workers.remote())
        ray.get(rollouter.set_max_required_samples.remote())
        self.set_total_train_steps(-(-self.last_step // self.trigger_parameter_sync_step))
        # The rollouter pauses at its own limit. A full queue would drop a sample, and leave the last step short.
        queue = MessageQueueClient(MessageQueue.remote(self.config, sys.maxsize))
        ray.get(rollouter.set_message_queue_client.remote(queue))
        self.set_message_queue_client(queue)

    def _resumed_step(self) -> int:
        """verl's own count skips a step on resuming."""
        if self.current_param_version == 0:
            return 0
        trainer = self.config.trainer
        by_path = trainer.resume_mode == "resume_path"
        file = (Path(trainer.resume_from_path) if by_path else self._checkpoint_folder()) / STEP_FILE
        if file.exists():
            return int(file.read_text())
        return self.current_param_version * self.trigger_parameter_sync_step

    def _checkpoint_folder(self) -> Path:
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.current_param_version}")

    @property
    def _on_last_step(self) -> bool:
        return self.global_steps >= self.last_step or self.session.stopping

    async def fit_step(self, batch_dict: object = None) -> None:
        self.session.begin_step(self.global_steps, self.last_step)
        self._validation = {}
        try:
            await super().fit_step(batch_dict)
        except TrainingStopException:
            await self._rollout_outcome
            raise VerlCompatError(
                f"verl's rollout ended before it had sampled step {self.global_steps} of {self.last_step}. "
                "Start the job again to resume from its last checkpoint."
            ) from None
        own = set(self.metrics) | set(self._validation)

        def log_others(metrics: Metrics) -> None:
            # verl logs its own once for each sync, as their means.
            if others := {name: value for name, value in metrics.items() if name not in {*own, *self._validation}}:
                self.logger.log(data=others, step=self.current_param_version)

        self.session.log_and_end_step({**self.metrics, **self._validation}, log_others, dict)
        if self.session.stopping:
            await self._end_early()

    async def _close_cycle(self) -> None:
        if self.local_trigger_step != 1:
            self._fit_update_local_step()
            await self._fit_update_weights()

    async def _end_early(self) -> None:
        """What a last step does, if the request to stop came too late for this one to do it."""
        self.global_steps -= 1
        validated = self._validation and self.local_trigger_step == 1
        await self._close_cycle()
        if not validated:
            await self._fit_validate()
            self.session.last_metrics.update(self._validation)
        self._fit_save_checkpoint()
        raise Finished

    def _fit_compute_reward(self, batch: Batch) -> Batch:
        if batch_reward := self.session.algorithm.batch_reward:
            batch_reward(batch)
        return super()._fit_compute_reward(batch)

    def _fit_collect_metrics(self, batch: Batch) -> None:
        super()._fit_collect_metrics(batch)
        self._complete_metrics(self.metrics)

    async def _get_samples_from_queue(self) -> tuple[int | None, Batch | None]:
        self.session.begin_sample(on_own_gpus=not self._samples_here)
        samples = asyncio.ensure_future(super()._get_samples_from_queue())
        while not samples.done():
            # A rollouter that has died sends no end mark.
            await asyncio.wait([samples], timeout=0.5)
            if self._rollout_outcome.done():
                self._rollout_outcome.result()
        if samples.result()[1] is not None:
            self.session.end_sample()
        return samples.result()

    def _balance_batch(self, batch: Batch, metrics: Metrics, *args: object, **kwargs: object) -> object:
        # Called while the samples are assembled, and asks the workers for their layout.
        self.session.end_sample()
        return super()._balance_batch(batch, metrics, *args, **kwargs)

    def _compute_old_log_prob(self, batch: Batch) -> tuple[Batch, float]:
        if self.trigger_parameter_sync_step == 1:
            # verl's snapshot of the weights would never be read.
            return SeparateRayPPOTrainer._compute_old_log_prob(self, batch)
        return super()._compute_old_log_prob(batch)

    def _fit_update_local_step(self) -> None:
        if self._on_last_step:
            # Close the cycle, or its steps would be neither synced nor saved.
            self.local_trigger_step = self.trigger_parameter_sync_step
        super()._fit_update_local_step()

    async def _fit_update_weights(self) -> object:
        with self.session.updating_weights(synced=self.local_trigger_step == 1):
            return await super()._fit_update_weights()

    def _is_due(self, every: int) -> bool:
        if every <= 0 or self.local_trigger_step != 1:
            return False
        return self._on_last_step or self.current_param_version % every == 0

    async def _fit_validate(self, val_before_train: bool = False) -> None:
        if not (val_before_train or self._is_due(self.config.trainer.test_freq)):
            return
        with (
            self.session.validating(on_own_gpus=not self._validates_here) as self._validation,
            _keep_validation.on(self.logger, self._validation),
        ):
            await super()._fit_validate(val_before_train=True)

    def _fit_save_checkpoint(self, force: bool = False) -> None:
        if self._is_due(self.config.trainer.save_freq) and self.current_param_version != self.last_ckpt_version:
            with marked_timer("save_checkpoint", self.timing_raw):
                self._save_checkpoint()
            self.last_ckpt_version: int = self.current_param_version
        else:
            # verl also saves when a spot instance is about to expire.
            super()._fit_save_checkpoint()

    def _save_checkpoint(self) -> None:
        if self.session.may_save(self._on_last_step):
            super()._save_checkpoint()


@patch("verl.utils.tracking:Tracking.log")
def _keep_validation(metrics: Metrics, log: Original, data: Metrics, step: int) -> None:
    """The fully async trainer logs a validation's metrics, and never returns them."""
    metrics.update(data)
    log(data=data, step=step)


def train(config: DictConfig, session: Session) -> None:
    tokenizer, processor = choices.tokenizer_and_processor(config)
    workers, group_class = roles.worker_classes(config)
    trainer = AsyncTrainer(
        config=config,
        tokenizer=tokenizer,
        role_worker_mapping=workers,
        resource_pool_manager=roles.create_resource_pool_manager(config, workers),
        ray_worker_group_cls=group_class,
        **({"processor": processor} if traits.ASYNC_TRAINER_TAKES_PROCESSOR else {}),
    )
    with parts.closing_tracker(trainer):
        # Not asyncio.run, which holds an interrupt back until the next await.
        loop = asyncio.new_event_loop()
        loop.call_soon(_keep_awake, loop)
        loop.run_until_complete(trainer.train(session, processor))


def _keep_awake(loop: asyncio.AbstractEventLoop) -> None:
    """An interrupt that another thread raises does not wake a sleeping loop."""
    loop.call_later(0.5, _keep_awake, loop)
