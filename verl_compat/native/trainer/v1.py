"""The synchronous v1 trainer, the default from verl 0.9.0. Its own `on_*` methods do verl's work."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import transfer_queue
from omegaconf import DictConfig
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from verl_compat.native import (
    actors,
)
from verl_compat.native.trainer import parts, place_in_data
from verl_compat.native.trainer.lockstep import Lockstep

if TYPE_CHECKING:
    from verl_compat.trainer.session import Session


class V1Trainer(Lockstep, PPOTrainerSync):
    def init_workers(self) -> None:
        self._setup()
        runner = TaskRunnerV1.__ray_actor_class__()
        runner.config, runner.trainer = self.config, self
        runner.init_agent_loop_manager()
        self.agent_loop_manager = runner.agent_loop_manager

    def _load_checkpoint(self) -> None:
        """`_setup` calls this, but the other trainers load in `fit`."""

    def fit(self) -> None:
        place_in_data.resume(self, lambda: PPOTrainerSync._load_checkpoint(self), counts_epochs=False)
        self.session.begin_training()
        self.on_init_end()
        super().fit(self.agent_loop_manager)

    def _watch_sampling(self) -> None:
        """v1 only logs a failed agent loop or reward, and trains on the rest. The other trainers raise it.

        The sample hooks are in `step` and `on_sample_end`, since here generating only submits the prompts.
        """
        if self.config.trainer.v1.sampler.get("sync_refill_failed_groups"):
            return
        workers, sample = self.agent_loop_manager.agent_loop_workers, self.replay_buffer.sample
        actors.in_each(workers, _keep_failures)

        def sample_or_raise(*args: Any, **kwargs: Any) -> Any:
            try:
                return sample(*args, **kwargs)
            finally:
                if any(getattr(self.replay_buffer, "failure_keys", {}).values()):
                    actors.in_each(workers, _raise_failure)

        self.replay_buffer.sample = sample_or_raise

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self.session.begin_sample(on_own_gpus=False)
        return super().step(*args, **kwargs)

    def on_sample_end(self) -> None:
        super().on_sample_end()
        self.session.end_sample()


def _keep_failures(worker: Any) -> None:
    run = worker._run_agent_loop

    async def run_and_keep(*args: Any, **kwargs: Any) -> Any:
        try:
            return await run(*args, **kwargs)
        except Exception as error:
            worker.last_failure = error
            raise

    worker._run_agent_loop = run_and_keep


def _raise_failure(worker: Any) -> None:
    if hasattr(worker, "last_failure"):
        raise worker.last_failure


def train(config: DictConfig, session: Session) -> None:
    parts.validate(config)
    config.transfer_queue.enable = True
    transfer_queue.init(config.transfer_queue)
    try:
        V1Trainer(config=config).train(session)
    finally:
        transfer_queue.close()
