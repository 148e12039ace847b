"""The synchronous v1 trainer, the default from verl 0.9.0. Its own `on_*` methods do verl's work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
import transfer_queue
from omegaconf import DictConfig, OmegaConf
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils

from verl_compat.cluster import shipping
from verl_compat.installed import traits
from verl_compat.installed.patching import patch
from verl_compat.job_config.algorithm import FILTER
from verl_compat.maths import correction
from verl_compat.reward import contract
from verl_compat.trainer.loops import parts, refilling, v1_batch, v1_dump, v1_queue
from verl_compat.trainer.loops.lockstep import Lockstep

if TYPE_CHECKING:
    from tensordict import TensorDict
    from transfer_queue import KVBatchMeta
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

    from verl_compat.installed.protocols import Batch, Original
    from verl_compat.trainer.base import Metrics
    from verl_compat.trainer.session import Session


#: verl looks for finished responses every 2 s. The GPUs idle for up to that long after each round of sampling.
POLL_SECONDS = 0.4


class V1Trainer(Lockstep, PPOTrainerSync):
    def __init__(self, config: DictConfig) -> None:
        # The place of each prompt of this step, by its uid.
        self._places: dict[str, int] = {}
        with _without_verl_filter(config):
            super().__init__(config=config)
        # verl has no setting for this.
        self.replay_buffer.poll_interval = min(getattr(self.replay_buffer, "poll_interval", 0), POLL_SECONDS)
        v1_dump.add_reward_columns(self)

    def init_workers(self) -> None:
        with _without_verl_filter(self.config):
            self._setup()
        runner = TaskRunnerV1.__ray_actor_class__()
        runner.config, runner.trainer = self.config, self
        runner.init_agent_loop_manager()
        self.agent_loop_manager = runner.agent_loop_manager

    def _load_checkpoint(self) -> None:
        """`_setup` calls this, but the other trainers load in `fit`."""

    def fit(self) -> None:
        refilling.resume(self, self.session, lambda: PPOTrainerSync._load_checkpoint(self), counts_epochs=False)
        self.session.begin_training()
        self.on_init_end()
        super().fit(self.agent_loop_manager)

    def _watch_sampling(self) -> None:
        """The sample hooks are in `step` and `on_sample_end`, since here generating only submits the prompts."""
        if not self.config.trainer.v1.sampler.get("sync_refill_failed_groups"):
            shipping.run_in(self.agent_loop_manager.agent_loop_workers, _watch_failures)
            _sample_or_raise.on(self.replay_buffer, self)
        _sample_step.on(self.replay_buffer, self)

    def _sample_and_score(self, sample: Original, request: dict[str, Any]) -> tuple[KVBatchMeta, Metrics]:
        batch, metrics = sample(**request)
        self._sort(batch)
        self._responses = v1_batch.Responses(self.config.actor_rollout_ref.rollout, self.tokenizer.pad_token_id)
        if batch_reward := self.session.algorithm.batch_reward:
            self._responses.rescore(batch, batch_reward)
        return batch, metrics

    def _sample_full_batch(self, sample: Original, request: dict[str, Any]) -> tuple[KVBatchMeta, Metrics]:
        rounds: list[KVBatchMeta] = []
        metrics: Metrics = {}

        def sample_round(prompts: int) -> Batch:
            # `step` has submitted the first round.
            if rounds:
                self._add_prompts_to_generate(prompts)
            batch, of_round = self._sample_and_score(sample, {**request, "batch_size": prompts})
            rounds.append(batch)
            metrics.update(of_round)
            return self._responses.read(batch)

        kept = self.session.fill(sample_round, self.steps_per_epoch)
        tags = {key: tag for batch in rounds for key, tag in zip(batch.keys, batch.tags, strict=True)}
        keys = [key for key in tags if _uid(key) in kept]
        if dropped := list(tags.keys() - keys):
            transfer_queue.kv_clear(keys=dropped, partition_id="train")
        return replace(rounds[0], keys=keys, tags=[tags[key] for key in keys]), metrics

    def _next_train_batch(self, num_prompts: int | None = None) -> TensorDict:
        if not self.session.algorithm.group_filter:
            return super()._next_train_batch(num_prompts)
        columns = self.train_dataloader.take(num_prompts)
        uids = np.array([str(uuid4()) for _ in columns["raw_prompt"]], dtype=object)
        return tensordict_utils.get_tensordict({**columns, "uid": uids}, {"global_steps": self.global_steps})

    def _submit_batch_to_rollout(self, batch: TensorDict) -> object:
        for uid in batch["uid"]:
            self._places[uid] = len(self._places)
        return super()._submit_batch_to_rollout(batch)

    def _sort(self, batch: KVBatchMeta) -> None:
        """Into the order of the prompts. They come as they happened to end, which would decide their mini-batches."""

        def place(row: int) -> tuple[int, ...]:
            key = batch.keys[row]
            if _uid(key) not in self._places:
                return (len(self._places),)
            return (self._places[_uid(key)], *map(int, key.split("_")[1:]))

        batch.reorder(sorted(range(len(batch)), key=place))

    def _balance_batch(self, batch: KVBatchMeta, metrics: Metrics, *args: object, **options: object) -> KVBatchMeta:
        # It also pads the batch to whole mini-batches.
        batch = PPOTrainerSync._balance_batch(self, batch, {} if self.maths else metrics, *args, **options)
        if self.maths:
            self._sort(batch)
            batch.reorder(self._order([tag["seq_len"] for tag in batch.tags], self.maths, metrics))
        self._batch = batch
        return batch

    def _watch_advantages(self) -> None:
        show_queued_batch.apply(self)

    def _show(self, tensors: TensorDict) -> None:
        """`tensors` are the few that verl has read, as wide as the longest response. It writes the advantages back."""
        self._responses.show(self._batch, tensors, self.session.learn_from)

    def step(self, *args: object, **kwargs: object) -> object:
        self._places.clear()
        self.session.begin_sample(on_own_gpus=False)
        return super().step(*args, **kwargs)

    def on_sample_end(self) -> None:
        super().on_sample_end()
        self.session.end_sample()


@patch("verl.trainer.ppo.v1.replay_buffer:ReplayBuffer.sample", when=traits.V1_TRAINER)
def _sample_or_raise(trainer: V1Trainer, sample: Original, **request: object) -> object:
    """The v1 trainer only logs a failed agent loop or reward, and trains on the rest. The other trainers raise it."""
    try:
        return sample(**request)
    finally:
        if any(getattr(trainer.replay_buffer, "failure_keys", {}).values()):
            shipping.run_in(trainer.agent_loop_manager.agent_loop_workers, _raise_failure)


@patch("verl.trainer.ppo.v1.replay_buffer:ReplayBuffer.sample", when=traits.V1_TRAINER)
def _sample_step(trainer: V1Trainer, sample: Original, **request: object) -> tuple[KVBatchMeta, Metrics]:
    """The v1 trainer takes responses in the order in which they end. The filter and the batch reward go here too."""
    if trainer.session.algorithm.group_filter and request["partition_id"] == "train":
        return trainer._sample_full_batch(sample, request)
    return trainer._sample_and_score(sample, request)


@patch("verl.trainer.ppo.v1.trainer_base:compute_advantage_for_multi_trajectories", when=traits.V1_TRAINER)
def show_queued_batch(trainer: V1Trainer, estimate: Original, data: Batch, *args: object, **options: object) -> Batch:
    """An estimator in verl's registry does not get the batch, and nothing checks the scores. The v1 trainer also
    leaves rejected tokens in the `loss_mask` whose sum it divides by.
    """
    contract.require_finite(data.batch["token_level_scores"], lambda: trainer._responses.read(trainer._batch))
    if trainer.maths and correction.rejects(trainer.config):
        v1_batch.write(trainer._batch, {"response_mask": data.batch["response_mask"]})
    data = trainer._estimate(estimate, data, *args, **options)
    if trainer.session.wants_batch:
        trainer._show(data.batch)
    return data


@contextmanager
def _without_verl_filter(config: DictConfig) -> Iterator[None]:
    """The session filters groups. The key is off only while verl builds its parts, so hooks and logs see it on."""
    key = f"{FILTER}.enable"
    if not OmegaConf.select(config, key):
        yield
        return
    OmegaConf.update(config, key, False)
    try:
        yield
    finally:
        OmegaConf.update(config, key, True)


def _uid(key: str) -> str:
    """A response's key is its prompt's uid, its number in the group, and its part."""
    return key.partition("_")[0]


def _watch_failures(worker: AgentLoopWorker) -> None:
    _keep_failure.on(worker, worker)


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._run_agent_loop", when=traits.V1_TRAINER)
async def _keep_failure(worker: AgentLoopWorker, run: Original, /, *args: object, **row: object) -> object:
    """The v1 trainer's workers drop the error of a failed agent loop."""
    try:
        return await run(*args, **row)
    except Exception as error:
        worker.last_failure = error
        raise


def _raise_failure(worker: AgentLoopWorker) -> None:
    if hasattr(worker, "last_failure"):
        raise worker.last_failure


def train(config: DictConfig, session: Session) -> None:
    parts.validate(config)
    with v1_queue.running(config):
        V1Trainer(config=config).train(session)
