"""Turns rows with `messages` into the chat template's tokens, and marks those that the assistant wrote."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from verl_compat.agent_loop import prompts, tool_calls, tools
from verl_compat.agent_loop.templates import MARK, QUESTION
from verl_compat.errors import ConfigError
from verl_compat.trainer import data

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from verl import DataProto

Message = dict[str, Any]


class Template:
    """A tokenizer's chat template. `options` go to `apply_chat_template`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, object]) -> None:
        self.tokenizer, self._options = tokenizer, options
        if not (tokenizer.chat_template or options.get("chat_template")):
            raise ConfigError(
                "The model has no chat template. Give one as actor_rollout_ref.model.custom_chat_template."
            )
        # It need not be the tokenizer's eos_token: base models and Gemma have another.
        text = self._render([QUESTION, {"role": "assistant", "content": MARK}], {})
        added = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items() if str(token).strip()}
        if not (ends := [token for token in self._encode(text.rpartition(MARK)[2]) if token in added]):
            raise ConfigError(
                "The chat template does not end the assistant's turn with a special token, so the model would not "
                "learn to stop. Give one that does as actor_rollout_ref.model.custom_chat_template."
            )
        self._end_id, self._end = ends[0], added[ends[0]]

    def with_tools(self, messages: list[Message], options: dict[str, Any]) -> list[Message]:
        """Where the template would leave out the tools or the calls, they become text, as under `tools=`."""
        if any(message.get("tool_calls") for message in messages) and not self._shows_calls:
            messages = list(map(_with_calls_as_text, messages))
        if options.get("tools") and not self._shows_tools:
            messages = list(map(dict, tool_calls.list_in_system_message(list(messages), options["tools"])))
        return messages

    @cached_property
    def _shows_tools(self) -> bool:
        function = {"name": MARK, "description": "?", "parameters": {"type": "object", "properties": {}}}
        return MARK in self._render([QUESTION], {"tools": [{"type": "function", "function": function}]})

    @cached_property
    def _shows_calls(self) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": MARK, "arguments": {}}}
        return MARK in self._render([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], {})

    def encode(self, messages: list[Message], options: Mapping[str, object]) -> tuple[list[int], bytearray]:
        """The whole conversation's tokens, and 1 for each from a generation prompt to the end token after it.

        A template may rewrite earlier turns, as Qwen3's drops their reasoning. So a turn is found by counting the end
        tokens before it, and not by the length of its prompt.
        """
        whole = self._render(messages, options)
        tokens, parts = self._encode(whole), whole.split(self._end)
        starts = [0, *(place + 1 for place, token in enumerate(tokens) if token == self._end_id)]
        mask = bytearray(len(tokens))
        for turn in _answers(messages):
            *earlier, opening = self._render(messages[:turn], options, prompts_model=True).split(self._end)
            so_far = (
                parts if turn + 1 == len(messages) else self._render(messages[: turn + 1], options).split(self._end)
            )
            first, last = len(earlier), len(so_far) - 1
            if not first < last < len(starts) or len(starts) != len(parts):
                raise _lost(turn)
            # The generation prompt may differ from what a past turn has. What comes before it may not.
            if not (
                parts[first].startswith(opening)
                or parts[first].startswith(self._render(messages[:turn], options).rpartition(self._end)[2])
            ):
                raise _lost(turn)
            # Some tokenizers treat the start of a text in another way than what follows a special token.
            expected = self._encode(self._end + opening)[1:] if first else self._encode(opening)
            found = tokens[starts[first] : starts[last]]
            start = starts[first] + sum(1 for _ in takewhile(bool, map(int.__eq__, expected, found)))
            written = self.tokenizer.decode(tokens[start : starts[last] - 1]).strip()
            if so_far[first:last] != parts[first:last] and not self._end.join(so_far[:last]).rstrip().endswith(written):
                raise _lost(turn)
            mask[start : starts[last]] = b"\1" * (starts[last] - start)
        return tokens, mask

    def _render(
        self, messages: Sequence[Mapping[str, object]], options: Mapping[str, object], prompts_model: bool = False
    ) -> str:
        given = {**self._options, **options, "tokenize": False, "add_generation_prompt": prompts_model}
        return self.tokenizer.apply_chat_template(messages, **given)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


class Conversations:
    """All rows are encoded before the job, so that a bad one cannot end it. That takes 5 bytes for each token."""

    def __init__(self, name: str, dataset: Any, template: Template, limit: int) -> None:
        import numpy as np

        data.check_kind(name, dataset)
        tokens, trained, starts = array("i"), bytearray(), array("q", [0])
        # Arrow gives each dict the keys of all the others, with None.
        is_filled = hasattr(dataset, "column_names")
        schema_of = cache(lambda function: next(iter(tools.describe([function]).values())).schema())
        for number in range(len(dataset)):
            where = f"Row {number} of {name}"
            row = _plain(dataset[number], is_filled)
            messages = _messages(row, where)
            try:
                options = _options(row, schema_of)
                of_row, mask = template.encode(template.with_tools(messages, options), options)
            except Exception as error:
                raise ConfigError(f"{where} does not fit the chat template. {type(error).__name__}: {error}") from error
            if len(of_row) > limit:
                raise ConfigError(
                    f"{where} has {len(of_row)} tokens, and data.max_prompt_length + data.max_response_length is "
                    f"{limit}. Raise either, or remove the row. A conversation is never cut."
                )
            tokens.extend(of_row)
            trained += mask
            starts.append(len(tokens))
        # Ray's object store shares arrays without a copy.
        self._tokens, self._trained, self._starts = map(np.asarray, (tokens, trained, starts))
        self._padding = template.tokenizer.pad_token_id or 0
        self.longest = int(np.diff(self._starts).max())
        #: Tells a resume whether the data is the same.
        self.verl_compat_digest = hashlib.sha256(tokens).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> int:
        """A loader only draws the numbers, for `batch`."""
        return number

    def batch(self, numbers: Sequence[int]) -> DataProto:
        """For `Workers`, the first token of a row is its prompt. `response_mask` has the assistant's tokens."""
        import numpy as np
        import torch
        from verl import DataProto

        rows = np.asarray(numbers)
        starts, ends = self._starts[rows, None], self._starts[rows + 1, None]
        positions = np.arange((ends - starts).max())
        is_token = starts + positions < ends
        places = np.where(is_token, starts + positions, 0)
        tokens = np.where(is_token, self._tokens[places], self._padding)
        columns = {
            "input_ids": tokens,
            "prompts": tokens[:, :1],
            "responses": tokens[:, 1:],
            "attention_mask": is_token,
            "position_ids": positions * is_token,
            "response_mask": (self._trained[places] * is_token)[:, 1:],
        }
        return DataProto.from_dict({name: torch.tensor(each).long() for name, each in columns.items()}, {"index": rows})


def _answers(messages: list[Message]) -> list[int]:
    """A greeting that opens the conversation answers no prompt."""
    return [turn for turn, message in enumerate(messages) if turn and message["role"] == "assistant"]


def _lost(turn: int) -> ValueError:
    return ValueError(
        f"It is not clear which tokens are those of message {turn}, since the template writes it in another way when "
        "more follow. Give another template as actor_rollout_ref.model.custom_chat_template, or remove the row."
    )


def _messages(row: object, where: str) -> list[Message]:
    if not isinstance(row, Mapping) or not isinstance(row.get("messages"), list):
        raise ConfigError(
            f'{where} needs a list in its column \'messages\': [{{"role": "user", "content": ...}}, ...].'
        )
    prompts.check_row(row["messages"], None, where)
    messages = [{key: value for key, value in each.items() if value is not None} for each in row["messages"]]
    if not _answers(messages):
        roles = ", ".join(message["role"] for message in messages) or "none"
        raise ConfigError(f"{where} has no answer with the role 'assistant' to train on. Its roles are: {roles:.200}.")
    for message in messages:
        if not isinstance(content := message.setdefault("content", ""), str):
            if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
                raise ConfigError(f"{where} has {content!r:.80} as a message's content. sft trains only on text.")
            message["content"] = "".join(part["text"] for part in content)
        for call in message.get("tool_calls") or ():
            # OpenAI's format has them as JSON, which most templates would put in quotes.
            with suppress(AttributeError, KeyError, TypeError, ValueError):
                function = call.get("function", call)
                function["arguments"] = json.loads(function["arguments"])
    return messages


def _options(row: Mapping[str, Any], schema_of: Callable[[object], object]) -> dict[str, Any]:
    """The row's own options for the template."""
    options: dict[str, Any] = {}
    for key, kind in (("enable_thinking", bool), ("tools", list)):
        value = row.get(key)
        value = json.loads(value or "null") if isinstance(value, str) else value
        # pandas has NaN in an empty cell.
        if value is not None and value == value:
            if not isinstance(value, kind):
                raise TypeError(f"The column {key!r} must hold a {kind.__name__}, not {value!r:.80}.")
            options[key] = value
    if given := options.pop("tools", None):
        options["tools"] = [schema_of(each) if callable(each) else each for each in given]
    return options


def _with_calls_as_text(message: Message) -> Message:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [tool_calls.write(function["name"], function.get("arguments", {})) for function in functions]
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}


def _plain(value: Any, drops_none: bool) -> Any:
    """pandas gives arrays in place of lists."""
    if isinstance(value, Mapping):
        return {key: _plain(each, drops_none) for key, each in value.items() if not (drops_none and each is None)}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(each, drops_none) for each in value] if isinstance(value, list | tuple) else value
