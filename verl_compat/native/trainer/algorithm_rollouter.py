"""The fully async rollouter reads the data and validates, so those parts of the user's algorithm run in it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError
from verl_compat.native import datasets
from verl_compat.native.trainer import parts
from verl_compat.native.trainer.rollouter import Rollouter

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.trainer.algorithm import Algorithm


class AlgorithmRollouter(Rollouter):
    def __init__(self, config: DictConfig, algorithm: Algorithm, **arguments: Any) -> None:
        datasets.provide(algorithm.data, config)
        self._algorithm = algorithm
        self._refusal: ConfigError | None = None
        try:
            super().__init__(config, **arguments)
        except ConfigError as error:
            # Ray would turn it into the actor's death.
            self._refusal = error

    def limit_steps(self) -> int:
        if self._refusal:
            raise self._refusal
        return super().limit_steps()

    async def init_workers(self) -> None:
        await super().init_workers()
        manager, batch_reward = self.async_rollout_manager, self._algorithm.batch_reward
        for_training, for_validation = manager.generate_sequences_single, manager.generate_sequences

        async def generate_with_columns(prompts: Any) -> Any:
            columns, replies = dict(prompts.non_tensor_batch), await for_training(prompts)
            replies.non_tensor_batch = {**columns, **replies.non_tensor_batch}
            return replies

        def generate_and_score(prompts: Any) -> Any:
            columns, replies = dict(prompts.non_tensor_batch), for_validation(prompts)
            parts.score_replies(batch_reward, columns, replies)
            return replies

        if self._algorithm.reads_batch:
            manager.generate_sequences_single = generate_with_columns
        if batch_reward:
            manager.generate_sequences = generate_and_score
