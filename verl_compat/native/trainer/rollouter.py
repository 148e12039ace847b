"""verl's fully async rollouter: pinned, bounded by training steps, and no longer silent when it fails."""

import asyncio
import itertools
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig
from verl.experimental.fully_async_policy.fully_async_rollouter import FullyAsyncRollouter

from verl_compat.native import (
    pools,
)
from verl_compat.native.trainer import parts


class Rollouter(FullyAsyncRollouter.__ray_actor_class__):
    total_rollout_steps: int

    def __init__(self, config: DictConfig, **arguments: Any) -> None:
        pools.pin(config)
        super().__init__(config=config, **arguments)
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None

    async def init_workers(self) -> None:
        await super().init_workers()
        # On a thread, since waking starts an event loop.
        await asyncio.to_thread(parts.mend_reward_model, self)

    def limit_steps(self) -> int:
        """Stop at whole training batches, within every limit of the config. Returns how many."""
        steps = self.total_rollout_steps // self.required_samples
        steps = min(steps, self.config.trainer.total_training_steps or steps)
        self.total_rollout_steps = steps * self.required_samples
        return steps

    def resume_after(self, step: int) -> None:
        self.load_checkpoint()
        self.global_steps = step * self.required_samples + 1

    def _create_continuous_iterator(self) -> Iterator[tuple[int, Any]]:
        # A checkpoint's loader is ahead by the prompts that were queued, so a resumed run could run dry.
        return ((epoch, batch) for epoch in itertools.count() for batch in self.train_dataloader)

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
