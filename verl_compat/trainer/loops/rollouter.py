"""verl's fully async rollouter: pinned, bounded by steps, exact about its place, and not silent when it fails."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from omegaconf import DictConfig
from verl.experimental.fully_async_policy.fully_async_rollouter import FullyAsyncRollouter

from verl_compat.checkpoints import place_in_data
from verl_compat.checkpoints.loader_state import Untrained
from verl_compat.cluster import pools
from verl_compat.errors import ConfigError
from verl_compat.installed.patching import patch
from verl_compat.trainer import data
from verl_compat.trainer.loops import parts

if TYPE_CHECKING:
    from verl.experimental.fully_async_policy.detach_utils import RolloutSample

    from verl_compat.installed.protocols import Batch, Original
    from verl_compat.trainer.algorithm import Algorithm


#: verl overwrites `agent_name` with its single-turn loop, unless multi_turn.enable is set. This column keeps the row's.
_OWN_LOOP = "__agent_name__"


class Rollouter(FullyAsyncRollouter.__ray_actor_class__):
    total_rollout_steps: int

    def __init__(self, config: DictConfig, algorithm: Algorithm, **arguments: object) -> None:
        data.provide(algorithm.data, config)
        self._algorithm = algorithm
        self._refusal: ConfigError | None = None
        try:
            pools.pin(config)
            super().__init__(config=config, **arguments)
        except ConfigError as error:
            # Ray would turn it into the actor's death.
            self._refusal = error
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None
        self._untrained = Untrained()

    async def init_workers(self) -> None:
        await super().init_workers()
        # On a thread, since waking starts an event loop.
        await asyncio.to_thread(parts.prepare_scoring, self)
        if self._algorithm.reads_batch:
            _keep_columns.on(self.async_rollout_manager)
        if batch_reward := self._algorithm.batch_reward:
            _score_validation.on(self.async_rollout_manager, batch_reward)

    def limit_steps(self) -> int:
        """Stop at whole training batches, within every limit of the config. Returns how many."""
        if self._refusal:
            raise self._refusal
        place_in_data.check(self.train_dataloader, self.config)
        steps = self.total_rollout_steps // self.required_samples
        steps = min(steps, self.config.trainer.total_training_steps or steps)
        self.total_rollout_steps = steps * self.required_samples
        return steps

    def resume_after(self, step: int) -> None:
        def load() -> None:
            self.load_checkpoint()
            self.global_steps = step

        self._untrained = Untrained(place_in_data.resume(self, load, counts_epochs=False))
        self.global_steps = step * self.required_samples + 1

    def _create_continuous_iterator(self) -> Iterator[tuple[int, dict[str, object]]]:
        loader = self.train_dataloader
        before = loader.state_dict()
        # verl's own checkpoints are ahead by the prompts that were queued, so a resumed run could run dry.
        for epoch in itertools.count():
            for batch in loader:
                is_due = self._untrained.admit(self.global_steps, before)
                before = loader.state_dict()
                if is_due:
                    yield epoch, {**batch, _OWN_LOOP: batch["agent_name"]} if "agent_name" in batch else batch

    async def _process_single_sample_streaming(self, rollout_sample: RolloutSample) -> None:
        columns = rollout_sample.full_batch.non_tensor_batch
        columns.pop("agent_name", None)
        if _OWN_LOOP in columns:
            columns["agent_name"] = columns.pop(_OWN_LOOP)
        await super()._process_single_sample_streaming(rollout_sample)
        self._untrained.queue(int(rollout_sample.sample_id.rpartition("_")[2]))

    async def reset_staleness(self, *args: object, **kwargs: object) -> object:
        # After each sync, so that a job that seldom saves does not keep a state for every prompt.
        await self._count_taken()
        return await super().reset_staleness(*args, **kwargs)

    async def save_checkpoint(self, local_global_step_folder: str) -> None:
        """verl saves its loader as it is, and so would skip the prompts that are on their way."""
        await self._count_taken()
        Path(local_global_step_folder).mkdir(parents=True, exist_ok=True)
        torch.save(self._untrained.state(self.train_dataloader.state_dict()), Path(local_global_step_folder, "data.pt"))

    async def _count_taken(self) -> None:
        counts = await self.message_queue_client.get_statistics()
        self._untrained.take(counts["total_consumed"] + counts["dropped_samples"])

    async def _streaming_generation_main(self) -> None:
        try:
            await super()._streaming_generation_main()
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._ended.set()

    async def outcome(self) -> None:
        """Returns when generation is over, or raises its error. verl's `fit` takes both for success."""
        await self._ended.wait()
        if self._failure is not None:
            raise self._failure


@patch(
    "verl.experimental.fully_async_policy.fully_async_rollouter:FullyAsyncAgentLoopManager.generate_sequences_single"
)
async def _keep_columns(generate: Original, prompts: Batch) -> Batch:
    """The rollouter drops the dataset's columns, which the user's functions read."""
    columns, responses = dict(prompts.non_tensor_batch), await generate(prompts)
    responses.non_tensor_batch = {**columns, **responses.non_tensor_batch}
    return responses


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopManager.generate_sequences")
def _score_validation(batch_reward: Callable[[Batch], None], generate: Original, prompts: Batch) -> Batch:
    """The rollouter would validate with no batch reward."""
    columns, responses = dict(prompts.non_tensor_batch), generate(prompts)
    parts.score_responses(batch_reward, columns, responses)
    return responses
