"""verl's own tool loop, made to work as on the release whose maths the job has."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from verl_compat.agent_loop import templates
from verl_compat.catalog.releases import read_ranges
from verl_compat.cluster import shipping
from verl_compat.config.decisions import TOOL_FILES
from verl_compat.installed import traits
from verl_compat.installed.choices import followed_release
from verl_compat.installed.detection import detect
from verl_compat.installed.patching import patch
from verl_compat.reward.contract import takes

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle
    from verl.experimental.agent_loop.tool_agent_loop import AgentData, ToolAgentLoop
    from verl.experimental.agent_loop.tool_parser import FunctionCall
    from verl.tools.base_tool import BaseTool

    from verl_compat.installed.protocols import Original

#: Whether a release has a trait. `bool` asks the installed one.
Has = Callable[[traits.Trait], bool]

#: The stable maths have this release's tool loop. Like them, that never changes.
_STABLE = "0.9.1"
_LOOP = "verl.experimental.agent_loop.tool_agent_loop:ToolAgentLoop"
_agent_data: ContextVar[AgentData] = ContextVar("agent_data")


def hold(agent_loop_workers: Iterable[ActorHandle], config: DictConfig) -> None:
    if any(map(config.actor_rollout_ref.rollout.multi_turn.get, TOOL_FILES)):
        release, options = followed_release(config) or _STABLE, templates.options_of(config)
        shipping.run_in(agent_loop_workers, _hold_worker, release, options)


def _hold_worker(_worker: object, release: str, options: Mapping[str, object]) -> None:
    follow(release, options)


def follow(release: str, options: Mapping[str, object]) -> ExitStack:
    """In this process. `options` are the job's for the chat template. Returns the undo."""
    has: Has = bool if release == detect().release else partial(_release_has, release)
    undo = ExitStack()
    undo.enter_context(_start_row.apply(has, {}))
    undo.enter_context(_watch_tools.apply(has))
    if has is not bool:
        undo.enter_context(_frame_results.apply(has, options))
        undo.enter_context(_word_error.apply(has))
    return undo


def _release_has(release: str, trait: traits.Trait) -> bool:
    return release in read_ranges(trait.releases)


@patch(f"{_LOOP}.run")
async def _start_row(has: Has, shared: dict[str, BaseTool], run: Any, /, *args: object, **row: object) -> object:
    """On 0.7 each row has tool objects of its own, and on other releases all share them. What a tool puts in
    `agent_data.extra_fields` reaches the batch only from 0.7.1."""
    loop = run.__self__
    if _builds_for_each_row(has) != _builds_for_each_row(bool):
        loop.tools = {
            name: _rebuilt(tool) if _builds_for_each_row(has) else shared.setdefault(name, tool)
            for name, tool in loop.tools.items()
        }
    output = await run(*args, **row)
    fields = vars(loop).get("_fields_of_tools", {})
    others = {name: value for name, value in output.extra_fields.items() if name not in fields}
    output.extra_fields = {**others, **fields} if has(traits.KEEPS_FIELDS_OF_TOOLS) else others
    return output


def _builds_for_each_row(has: Has) -> bool:
    return has(traits.TOOLS_GET_AGENT_DATA) and not has(traits.WORKER_BUILDS_TOOLS)


def _rebuilt(tool: BaseTool) -> BaseTool:
    # A plain function has no state.
    return type(tool)(config=tool.config, tool_schema=tool.tool_schema) if hasattr(tool, "execute") else tool


@patch(f"{_LOOP}._handle_processing_tools_state")
async def _watch_tools(has: Has, handle: Any, data: AgentData) -> object:
    """On 0.6 only this method has the row's `agent_data`, and that has no `extra_fields`."""
    loop = handle.__self__
    _agent_data.set(data)
    for tool in loop.tools.values():
        if hasattr(tool, "execute"):
            _give_agent_data.on(tool, has)
    fields = vars(loop).setdefault("_fields_of_tools", {})
    others = vars(data).setdefault("extra_fields", {}).keys() - fields.keys()
    state = await handle(data)
    fields.update({name: value for name, value in data.extra_fields.items() if name not in others})
    return state


@patch("verl.tools.base_tool:BaseTool.execute")
def _give_agent_data(has: Has, execute: Original, /, *args: object, **options: object) -> object:
    """From 0.7.0 a tool gets `agent_data=`. If it takes none, or needs one on 0.6, the model reads a TypeError."""
    agent_data = options.pop("agent_data", None) or _agent_data.get(None)
    is_named = "agent_data" in inspect.signature(execute).parameters
    is_wanted = is_named or (has(traits.TOOLS_GET_AGENT_DATA) and takes(execute, "agent_data"))
    return execute(*args, **options, **({"agent_data": agent_data} if is_wanted else {}))


@patch(f"{_LOOP}._handle_processing_tools_state")
async def _frame_results(has: Has, options: Mapping[str, object], handle: Any, data: AgentData) -> object:
    """Before 0.9.0 a tool's result lacks what the template puts after the model's end token, and on 0.6 the next
    response opens without `data.apply_chat_template_kwargs`."""
    loop, start = handle.__self__, len(data.prompt_ids)
    (head, tail), (new_head, new_tail) = (_frame(loop, data.prompt_ids[-1], each, options) for each in (bool, has))
    # verl leaves out a result that would fill the response.
    limit = loop.response_length
    loop.response_length -= len(new_head + new_tail) - len(head + tail)
    try:
        state = await handle(data)
    finally:
        loop.response_length = limit
    if added := data.prompt_ids[start:]:
        body = added[len(head) :] if added[: len(head)] == head else added
        end = len(body) - len(tail)
        framed = new_head + (body[:end] + new_tail if body[end:] == tail else body)
        data.prompt_ids[start:] = framed
        data.response_mask[-len(added) :] = [0] * len(framed)
        if data.response_logprobs:
            data.response_logprobs[-len(added) :] = [0.0] * len(framed)
    return state


def _frame(loop: ToolAgentLoop, last: int, has: Has, options: Mapping[str, object]) -> tuple[list[int], list[int]]:
    """The tokens that a release puts before and after the results, when the model has ended with `last`."""
    template, turn = loop.processor or loop.tokenizer, [{"role": "user", "content": templates.MARK}]
    options = options if loop.processor or has(traits.RESULTS_GET_TEMPLATE_OPTIONS) else {}
    closed = template.apply_chat_template(turn, tokenize=False, add_generation_prompt=False, **options)
    opening = templates.render(template, turn, **options).removeprefix(closed)
    encode = partial(loop.tokenizer.encode, add_special_tokens=False)
    closing = encode(closed.partition(templates.MARK)[2])
    separates = has(traits.SEPARATES_TURNS) and closing[:1] == [last] and loop.tokenizer.decode(closing[1:]).isspace()
    return closing[1:] if separates else [], encode(opening)


@patch(f"{_LOOP}._call_tool")
async def _word_error(has: Has, call_tool: Any, call: FunctionCall, *args: object, **options: object) -> object:
    """From 0.8.0 the model reads other words when a call fails."""
    result = await call_tool(call, *args, **options)
    if has(traits.ERRORS_NAME_TOOL) != bool(traits.ERRORS_NAME_TOOL):
        tools = getattr(_agent_data.get(None), "_active_tools", call_tool.__self__.tools)
        response, (here, wanted) = result[0], (_error(call, list(tools), each) for each in (bool, has))
        if response.text and response.text.startswith(here):
            response.text = wanted + response.text.removeprefix(here)
    return result


def _error(call: FunctionCall, tools: list[str], has: Has) -> str:
    """How a release's error for `call` begins, in verl's words. What follows is the same on each."""
    try:
        json.loads(call.arguments)
    except (TypeError, ValueError) as error:
        not_json = str(error)
    else:
        not_json = ""
    if not has(traits.ERRORS_NAME_TOOL):
        return f"Error when executing tool: {not_json or (repr(call.name) if call.name not in tools else '')}"
    if call.name not in tools:
        return f"Unknown function '{call.name}'. Available tools: {tools}"
    return (
        f"Invalid JSON in arguments for '{call.name}': {not_json}"
        if not_json
        else f"Error executing tool '{call.name}': "
    )
