"""How a model is told of its tools, and how its calls are read and counted."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from verl_compat.agent_loop import templates
from verl_compat.agent_loop.templates import MARK, QUESTION, Message, Template
from verl_compat.agent_loop.tools import ToolError
from verl_compat.catalog.maths import SETTLED
from verl_compat.cluster import shipping
from verl_compat.errors import ConfigError
from verl_compat.installed.choices import put
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle

    from verl_compat.installed.protocols import Original

Schemas = Sequence[dict[str, Any]]

#: verl's name for its own tool loop. Datasets have it in their rows, and with `tools=` it stands for ours.
LOOP = "tool_agent"
#: The values of `multi_turn.format` that `read` understands.
FORMATS = ("hermes", "qwen3_coder")
#: The extra fields of each response. The errors include the timeouts.
COUNTS = ("tool_calls", "tool_errors", "tool_timeouts")
_SCHEMAS = f"{SETTLED}.tools"
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FORM = '{"name": ..., "arguments": {...}}'
_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>]*)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_SAMPLE_CALL: Message = {"name": "sample", "arguments": {"text": MARK}}


def record(config: DictConfig, schemas: Schemas) -> None:
    # Quoted, or OmegaConf would take a ${...} in a docstring for a reference.
    put(config, _SCHEMAS, quote(json.dumps(schemas), safe=' ",:'))


def schemas_of(config: DictConfig) -> Schemas:
    """Those of the job's `tools=`."""
    from omegaconf import OmegaConf

    return json.loads(unquote(OmegaConf.select(config, _SCHEMAS) or "[]"))


def offer(template: Template, messages: Iterable[Message], config: DictConfig) -> tuple[list[Message], Schemas | None]:
    """The messages and the tools to give `template`. If it has no place for tools, the system message lists them."""
    turns, schemas = list(messages), schemas_of(config)
    render = partial(templates.render, template, [QUESTION], **templates.options_of(config))
    if render(tools=schemas) != render(tools=None):
        return turns, schemas
    return list_in_system_message(turns, schemas), None


def list_in_system_message(turns: Sequence[Message], schemas: Schemas) -> list[Message]:
    listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
    text = f"Tools:\n{listed}\nTo call one, write {_OPEN}{_FORM}{_CLOSE}"
    if not turns or turns[0]["role"] != "system":
        return [{"role": "system", "content": text}, *turns]
    own = turns[0]["content"]
    content = f"{own}\n\n{text}" if isinstance(own, str) else [*own, {"type": "text", "text": f"\n\n{text}"}]
    return [{**turns[0], "content": content}, *turns[1:]]


def showing_tools(template: Template, config: DictConfig) -> Template:
    """A `template` that renders a prompt as the job's tool loop does."""
    if not schemas_of(config):
        return template
    showing = copy(template)
    showing.apply_chat_template = partial(_apply_with_tools, template, config)
    return showing


def _apply_with_tools(template: Template, config: DictConfig, messages: Iterable[Message], **options: object) -> object:
    turns, schemas = offer(template, messages, config)
    return template.apply_chat_template(turns, **{**templates.options_of(config), **options, "tools": schemas})


def write(name: str, arguments: object) -> str:
    """A call, for a template that renders none."""
    return _OPEN + json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) + _CLOSE


def find(response: str) -> list[str]:
    """The text of each call. One that the model only thinks about is not made."""
    # The prompt may have opened the first thought.
    said = _THOUGHT.sub("", response).rpartition("</think>")[2]
    return [part.partition(_CLOSE)[0] for part in said.split(_OPEN)[1:] if _CLOSE in part]


def read(call: str) -> tuple[str, dict[str, object]]:
    """The tool's name and its arguments. Raises ToolError."""
    if as_xml := _FUNCTION.fullmatch(call):
        return as_xml[1], dict(_PARAMETER.findall(as_xml[2]))
    try:
        # Models often write a line break inside a string.
        parsed = json.loads(call, strict=False)
        name, arguments = parsed["name"], parsed.get("arguments", {})
        arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, LookupError, TypeError, RecursionError):
        name = arguments = None
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ToolError(f"The call is not valid. Write it as {_FORM}")
    return name, arguments


def check_template(tokenizer: Template, processor: Template | None, config: DictConfig) -> None:
    """Refuse a model that would never see a tool's result, or whose calls would never be read."""
    from jinja2 import TemplateError

    template, options = processor or tokenizer, templates.options_of(config)
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _SAMPLE_CALL}]}
    try:
        prompt, options["tools"] = offer(template, [QUESTION], config)
        opening = templates.render(template, prompt, **options)
        if MARK not in templates.render_later(template, [{"role": "tool", "content": MARK}], **options):
            raise ValueError("it leaves out a tool's result")
        call = templates.render(template, [QUESTION, calling], **{**options, "tools": None})
        # A template that renders no calls tells the model in words how to write them.
        if not (_holds_sample(call) if MARK in call else _OPEN in opening):
            raise ValueError(f"its calls are in neither of the formats {' and '.join(FORMATS)}")
    except (TemplateError, TypeError, ValueError) as error:
        raise ConfigError(
            f"tools= cannot use the chat template of {config.actor_rollout_ref.model.path}: {error}. Set "
            "actor_rollout_ref.model.custom_chat_template, use verl's own tool config, or write an AgentLoop."
        ) from error


def _holds_sample(text: str) -> bool:
    try:
        return (_SAMPLE_CALL["name"], _SAMPLE_CALL["arguments"]) in map(read, find(text))
    except ToolError:
        return False


def count_in_every_row(agent_loop_workers: Iterable[ActorHandle], config: DictConfig) -> None:
    if schemas_of(config):
        shipping.run_in(agent_loop_workers, _count_in_worker)


def _count_in_worker(worker: object) -> None:
    _count_no_calls.on(worker)


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._run_agent_loop")
async def _count_no_calls(run: Original, /, *args: object, **row: object) -> object:
    """verl cannot join responses whose extra fields differ, and a row may name a loop that has no tools."""
    output = await run(*args, **row)
    # The v1 trainer's workers return nothing, and it needs no such help.
    if output is not None:
        output.extra_fields = {**dict.fromkeys(COUNTS, 0), **output.extra_fields}
    return output
