"""What verl's workers build for each row, in place of a subclass of their own changing base class."""

from __future__ import annotations

import inspect
import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from verl_compat.agent_loop.base import AgentLoop, Trajectory
from verl_compat.agent_loop.output import AgentOutput, to_native
from verl_compat.agent_loop.registry import LOOPS


class Bridge:
    def __init__(
        self,
        *,
        name: str,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        processor: Any,
        pickled: str | None = None,
        **_: Any,
    ) -> None:
        self.loop = (LOOPS[name] if pickled is None else _load(pickled))()
        self.loop.config = trainer_config.config
        self.loop.tokenizer, self.loop.processor = tokenizer, processor
        self.loop._trajectory = Trajectory(server_manager)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        loop = self.loop
        if inspect.isawaitable(setting_up := loop.setup()):
            await setting_up
        # Up to 0.7.1 all the rows of a batch share one dict.
        output = await loop.run(dict(sampling_params), **row)
        if not isinstance(output, AgentOutput):
            raise TypeError(f"{type(loop).__name__}.run returned {type(output).__name__}, not an AgentOutput.")
        # The v1 trainer fails on a row with no weight version, as when a loop never generated.
        versions = {f"{end}_global_steps": row["global_steps"] for end in ("min", "max") if "global_steps" in row}
        output = replace(
            output,
            metrics={**loop._trajectory.metrics, **dict(output.metrics)},
            extra_fields={**versions, **loop._trajectory.extra_fields, **output.extra_fields},
        )
        rollout = loop.config.actor_rollout_ref.rollout
        return to_native(output, rollout.prompt_length, rollout.response_length, loop.tokenizer.pad_token_id)


@cache
def _load(path: str) -> type[AgentLoop]:
    return pickle.loads(Path(path).read_bytes())
