"""verl's fully async rollouter under a task runner of the program's own, where no trainer holds the agent loops."""

from __future__ import annotations

import sys
import traceback
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from verl_compat.agent_loop import prompts
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Batch, Original

_MANAGER = "verl.experimental.fully_async_policy.fully_async_rollouter:FullyAsyncAgentLoopManager"
#: The rollouter of `run`, which does both by itself.
_OURS = "verl_compat.trainer.loops.rollouter"


def in_rollouter(module: ModuleType) -> ExitStack:
    manager = vars(module).get(_MANAGER.partition(":")[2])
    return _hold_agent_loops.on(manager) if manager else ExitStack()


@patch(f"{_MANAGER}._init_agent_loop_workers")
async def _hold_agent_loops(start: Any) -> None:
    """verl would train on a NaN score, and with the installed release's tool loop whatever the job's maths."""
    await start()
    if any(frame.f_globals.get("__name__") == _OURS for frame, _ in traceback.walk_stack(sys._getframe())):
        return
    manager = start.__self__
    prompts.hold_agent_loops(manager.agent_loop_workers, manager.config)
    _end_job_on_failure.on(manager)


@patch(f"{_MANAGER}.generate_sequences_single")
async def _end_job_on_failure(generate: Original, batch: Batch) -> object:
    """verl takes a failed agent loop or reward for the end of the data, and the job succeeds."""
    import ray

    try:
        return await generate(batch)
    except Exception:
        traceback.print_exc()
        # The rollouter's `fit` drops every exception, so only its death reaches the task runner.
        ray.kill(ray.get_runtime_context().current_actor)
        raise
