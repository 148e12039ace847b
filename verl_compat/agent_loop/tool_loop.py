"""The agent loop behind `tools=`."""

from __future__ import annotations

import asyncio
import copy
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from verl_compat.agent_loop import tool_calls
from verl_compat.agent_loop.base import AgentLoop
from verl_compat.agent_loop.output import AgentOutput
from verl_compat.agent_loop.tool_calls import COUNTS as COUNTS, LOOP
from verl_compat.agent_loop.tools import Tool, ToolError, ToolTimeoutError, describe
from verl_compat.config.decisions import AGENT_LOOP, ROLLOUT, TOOL_FILES
from verl_compat.errors import ConfigError
from verl_compat.installed import traits
from verl_compat.installed.choices import put

if TYPE_CHECKING:
    from omegaconf import DictConfig

logger = logging.getLogger(__name__)
_reported: set[tuple[str, type]] = set()


def choose(config: DictConfig, tools: Sequence[Callable[..., object]]) -> DictConfig:
    """With `tools`, a copy of `config` whose rows run our loop. It comes before the config is settled."""
    from omegaconf import OmegaConf

    schemas = [each.schema() for each in describe(tools).values()]
    # What is no config is refused as it is settled.
    if not (schemas and OmegaConf.is_dict(config) and (turns := OmegaConf.select(config, f"{ROLLOUT}.multi_turn"))):
        return config
    unread = [f"{ROLLOUT}.multi_turn.{name}" for name in TOOL_FILES if turns.get(name)]
    unread += [f"{ROLLOUT}.multi_turn.format"] * (turns.format not in tool_calls.FORMATS)
    unread += [AGENT_LOOP] * (OmegaConf.select(config, AGENT_LOOP) not in (LOOP, "single_turn_agent"))
    if unread:
        raise ConfigError(f"With tools=, the job would ignore {' and '.join(unread)}. Unset that, or pass no tools.")
    for name in ("max_parallel_calls", "max_tool_response_length"):
        if not (isinstance(turns[name], int) and turns[name] > 0):
            raise ConfigError(f"{ROLLOUT}.multi_turn.{name} is {turns[name]!r}. Set it to a whole number above 0.")
    config = copy.deepcopy(config)
    OmegaConf.set_readonly(config, False)
    put(config, AGENT_LOOP, LOOP)
    tool_calls.record(config, schemas)
    return config


def metrics(columns: Mapping[str, Sequence[int | None]]) -> dict[str, float]:
    """The mean of each count over a batch's responses. `columns` is its `non_tensor_batch`."""
    return {
        name.replace("_", "s/"): sum(count or 0 for count in columns[name]) / len(columns[name])
        for name in COUNTS
        if set(COUNTS) <= columns.keys()
    }


class ToolLoop(AgentLoop):
    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        self._counts = Counter(dict.fromkeys(COUNTS, 0))

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentOutput:
        rollout = self.config.actor_rollout_ref.rollout
        turns, length = rollout.multi_turn, rollout.response_length
        last_turn = min(turns.max_assistant_turns or math.inf, (turns.max_user_turns or math.inf) + 1)
        messages, schemas = tool_calls.offer(self.processor or self.tokenizer, row["raw_prompt"], self.config)
        prompt, media = await self.encode({**row, "raw_prompt": messages}, schemas)
        tokens: list[int] = []
        mask: list[int] = []
        log_probs: list[float] = []
        turn, seconds = 1, 0.0
        while True:
            params = {**sampling_params, "max_tokens": length - len(tokens)}
            response = await self.generate(prompt + tokens, params, **media)
            tokens += response.token_ids
            mask += [1] * len(response.token_ids)
            log_probs += response.log_probs or []
            calls = tool_calls.find(self.tokenizer.decode(response.token_ids, clean_up_tokenization_spaces=False))
            if not calls or turn >= last_turn or len(tokens) >= length:
                break
            start, at_once = time.perf_counter(), asyncio.Semaphore(turns.max_parallel_calls)
            results = await asyncio.gather(*(self._answer(call, at_once) for call in calls))
            seconds += time.perf_counter() - start
            added = await self.apply_chat_template(results, schemas, remove_system_prompt=True)
            # The score lies on the last token, which must be the model's.
            if len(tokens) + len(added) >= length:
                break
            tokens += added
            mask += [0] * len(added)
            log_probs += [0.0] * len(added)
            turn += 1
        return AgentOutput(
            prompt_ids=prompt,
            response_ids=tokens,
            response_mask=mask,
            response_logprobs=None if response.log_probs is None else log_probs,
            num_turns=2 * turn,
            metrics={"tool_calls": seconds},
            extra_fields=dict(self._counts),
            multi_modal_data=media,
            routed_experts=getattr(response.native, "routed_experts", None),
        )

    async def _answer(self, call: str, at_once: asyncio.Semaphore) -> dict[str, str]:
        self._counts["tool_calls"] += 1
        name = ""
        try:
            name, arguments = tool_calls.read(call)
            if name not in self._tools:
                raise ToolError(f"There is no tool {name}. The tools are {', '.join(self._tools)}.")
            async with at_once:
                text = await self._tools[name].call(arguments)
        except ToolError as error:
            self._counts.update(tool_errors=1, tool_timeouts=int(isinstance(error, ToolTimeoutError)))
            _report_once(name, error)
            text = f"Error: {error}"
        turns = self.config.actor_rollout_ref.rollout.multi_turn
        text = _shorten(text, turns.max_tool_response_length, turns.tool_response_truncate_side)
        # A tokenizer fails on half a surrogate pair, which JSON and file names can hold.
        return {"role": "tool", "content": text.encode(errors="replace").decode()}


def _shorten(text: str, limit: int, side: str) -> str:
    """In verl's words. `side` has the installed release's meaning, to which `build` has converted it."""
    if len(text) <= limit:
        return text
    if side not in ("left", "right"):
        return f"{text[: limit // 2]}...(truncated)...{text[len(text) - limit // 2 :]}"
    keeps_end = (side == "left") == bool(traits.NAMES_SIDE_TO_CUT)
    return f"(truncated)...{text[-limit:]}" if keeps_end else f"{text[:limit]}...(truncated)"


def _report_once(name: str, error: ToolError) -> None:
    """A fault of the tool itself, with its traceback. The model's mistakes are only counted."""
    cause = error if isinstance(error, ToolTimeoutError) else error.__cause__
    if cause is not None and (name, type(cause)) not in _reported:
        _reported.add((name, type(cause)))
        logger.warning("%.300s\nThe model is told. tools/errors counts the others.", error, exc_info=error.__cause__)
