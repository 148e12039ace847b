"""The synchronous v1 trainer, the default from verl 0.9.0. Its own `on_*` methods do verl's work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import torch
import transfer_queue
from omegaconf import DictConfig, OmegaConf
from ray.runtime_env import RuntimeEnv
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from verl_compat.checkpoints import place_in_data
from verl_compat.cluster import shipping
from verl_compat.cluster.environment import EXTERNAL_MODULES, join_modules, with_external_module
from verl_compat.installed.patching import patch
from verl_compat.maths import correction
from verl_compat.reward import contract
from verl_compat.trainer.loops import parts, v1_batch
from verl_compat.trainer.loops.lockstep import Lockstep

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.trainer.session import Session


#: verl looks for finished responses every 2 s. The GPUs idle for up to that long after each round of sampling.
POLL_SECONDS = 0.4


class V1Trainer(Lockstep, PPOTrainerSync):
    def __init__(self, config: DictConfig) -> None:
        # The place of each prompt of this step, by its uid.
        self._places: dict[str, int] = {}
        with _without_verl_filter(config):
            super().__init__(config=config)
        self.replay_buffer.poll_interval = min(getattr(self.replay_buffer, "poll_interval", 0), POLL_SECONDS)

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
        place_in_data.resume(self, lambda: PPOTrainerSync._load_checkpoint(self), counts_epochs=False)
        self.session.begin_training()
        self.on_init_end()
        super().fit(self.agent_loop_manager)

    def _watch_sampling(self) -> None:
        """The sample hooks are in `step` and `on_sample_end`, since here generating only submits the prompts."""
        sample = self._raising_failures(self.replay_buffer.sample)
        algorithm = self.session.algorithm

        def sample_and_score(**request: Any) -> tuple[Any, dict[str, Any]]:
            batch, metrics = sample(**request)
            self._sort(batch)
            self._responses = v1_batch.Responses(self.config.actor_rollout_ref.rollout, self.tokenizer.pad_token_id)
            if algorithm.batch_reward:
                self._responses.rescore(batch, algorithm.batch_reward)
            return batch, metrics

        def sample_step(**request: Any) -> tuple[Any, dict[str, Any]]:
            if algorithm.group_filter and request["partition_id"] == "train":
                return self._sample_full_batch(sample_and_score, algorithm.group_filter.batches_per_round, request)
            return sample_and_score(**request)

        self.replay_buffer.sample = sample_step

    def _raising_failures(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        """v1 only logs a failed agent loop or reward, and trains on the rest. The other trainers raise it."""
        if self.config.trainer.v1.sampler.get("sync_refill_failed_groups"):
            return sample
        workers = self.agent_loop_manager.agent_loop_workers
        shipping.in_each(workers, _keep_failures)

        def sample_or_raise(**request: Any) -> Any:
            try:
                return sample(**request)
            finally:
                if any(getattr(self.replay_buffer, "failure_keys", {}).values()):
                    shipping.in_each(workers, _raise_failure)

        return sample_or_raise

    def _sample_full_batch(self, sample: Callable[..., Any], batches: int, request: dict[str, Any]) -> Any:
        rounds: list[Any] = []
        metrics: dict[str, Any] = {}

        def sample_round() -> Any:
            # `step` has submitted the first batch.
            for _ in range(batches if rounds else batches - 1):
                self._add_batch_to_generate()
            batch, of_round = sample(**{**request, "batch_size": request["batch_size"] * batches})
            rounds.append(batch)
            metrics.update(of_round)
            return self._responses.read(batch)

        kept = self.session.fill(sample_round, self.steps_per_epoch)
        tags = {key: tag for batch in rounds for key, tag in zip(batch.keys, batch.tags, strict=True)}
        keys = [key for key in tags if _uid(key) in kept]
        if dropped := list(tags.keys() - keys):
            transfer_queue.kv_clear(keys=dropped, partition_id="train")
        return replace(rounds[0], keys=keys, tags=[tags[key] for key in keys]), metrics

    def _submit_batch_to_rollout(self, batch: Any) -> Any:
        for uid in batch["uid"]:
            self._places[uid] = len(self._places)
        return super()._submit_batch_to_rollout(batch)

    def _sort(self, batch: Any) -> None:
        """Into the order of the prompts. They come as they happened to end, which would decide their mini-batches."""

        def place(row: int) -> tuple[int, ...]:
            key = batch.keys[row]
            if _uid(key) not in self._places:
                return (len(self._places),)
            return (self._places[_uid(key)], *map(int, key.split("_")[1:]))

        batch.reorder(sorted(range(len(batch)), key=place))

    def _balance_batch(self, batch: Any, metrics: dict[str, Any], *args: Any, **options: Any) -> Any:
        # It also pads the batch to whole mini-batches.
        batch = PPOTrainerSync._balance_batch(self, batch, {} if self.maths else metrics, *args, **options)
        if self.maths:
            self._sort(batch)
            batch.reorder(self._order([tag["seq_len"] for tag in batch.tags], self.maths, metrics))
        self._batch = batch
        return batch

    def _watch_advantages(self) -> None:
        show_queued_batch.apply(self)

    def _show(self, tensors: Any) -> None:
        """`tensors` are the few that verl has read, as wide as the longest response. It writes the advantages back."""
        batch = self._responses.read(self._batch)
        width, narrow = batch.batch["responses"].shape[1], tensors["response_mask"].shape[1]
        batch.batch.update({key: v1_batch.padded(tensor, width) for key, tensor in tensors.items()})
        before = {key: batch.batch[key].clone() for key in v1_batch.PER_TOKEN if key in batch.batch}
        self.session.learn_from(batch)
        tensors.update({key: batch.batch[key][:, :narrow] for key in {*tensors.keys(), "advantages", "returns"}})
        if changed := {key: batch.batch[key] for key in before if not torch.equal(batch.batch[key], before[key])}:
            v1_batch.write(self._batch, changed)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._places.clear()
        self.session.begin_sample(on_own_gpus=False)
        return super().step(*args, **kwargs)

    def on_sample_end(self) -> None:
        super().on_sample_end()
        self.session.end_sample()


@patch("verl.trainer.ppo.v1.trainer_base:compute_advantage_for_multi_trajectories")
def show_queued_batch(trainer: V1Trainer, estimate: Callable[..., Any], data: Any, *args: Any, **options: Any) -> Any:
    """As `show_batch`. Also, the v1 trainer leaves rejected tokens in the `loss_mask` whose sum it divides by."""
    contract.require_finite(data.batch["token_level_scores"], lambda: trainer._responses.read(trainer._batch))
    if trainer.maths and correction.rejects(trainer.config):
        v1_batch.write(trainer._batch, {"response_mask": data.batch["response_mask"]})
    data = trainer._estimate(estimate, data, *args, **options)
    if trainer.session.wants_batch:
        trainer._show(data.batch)
    return data


@contextmanager
def _without_verl_filter(config: DictConfig) -> Iterator[None]:
    """The session filters groups, in the same way on every release."""
    key = "algorithm.filter_groups.enable"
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
    with running(config):
        V1Trainer(config=config).train(session)


_SHARED_NAMESPACE = "transfer_queue"
_NAMESPACE_VARIABLE = "VERL_COMPAT_QUEUE_NAMESPACE"


@contextmanager
def running(config: DictConfig) -> Iterator[None]:
    """The actors that are started in this block find the queue."""
    import transfer_queue

    config.transfer_queue.enable = True
    with _using(f"{_SHARED_NAMESPACE}_{uuid4().hex}"):
        transfer_queue.init(config.transfer_queue)
        try:
            yield
        finally:
            transfer_queue.close()


@patch("ray:get_actor")
def find_own_queue(own: str, get_actor: Callable[..., Any], name: str, namespace: str | None = None) -> Any:
    """TransferQueue looks for its controller in one namespace for the whole cluster, and would find another job's."""
    return get_actor(name, own if namespace == _SHARED_NAMESPACE else namespace)


@patch("ray.actor:ActorClass._remote")
def start_with_own_queue(own: str, start: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """TransferQueue's actors go into the job's own namespace, and every other actor must learn which that is."""
    if options.get("namespace") == _SHARED_NAMESPACE or str(options.get("name")).startswith("TransferQueue"):
        return start(*args, **{**options, "namespace": own})
    runtime_env = dict(options.get("runtime_env") or {})
    variables = runtime_env.get("env_vars") or {}
    modules = join_modules(variables.get(EXTERNAL_MODULES), with_external_module(__name__)[EXTERNAL_MODULES])
    runtime_env["env_vars"] = {**variables, EXTERNAL_MODULES: modules, _NAMESPACE_VARIABLE: own}
    return start(*args, **{**options, "runtime_env": RuntimeEnv(**runtime_env)})


def _using(namespace: str) -> ExitStack:
    undo = find_own_queue.apply(namespace)
    undo.push(start_with_own_queue.apply(namespace))
    return undo


# In the job's actors, verl imports this module as it is itself imported.
if _namespace := os.environ.get(_NAMESPACE_VARIABLE):
    _using(_namespace)
