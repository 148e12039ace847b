"""What a chat template makes of a conversation that grows by a turn at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

Template: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin"
Message = Mapping[str, Any]

#: A text that can be found again in what a template renders.
MARK = "verl-compat-mark"
QUESTION: Message = {"role": "user", "content": "?"}


def options_of(config: DictConfig) -> dict[str, Any]:
    """The job's arguments for `apply_chat_template`."""
    custom = config.actor_rollout_ref.model.get("custom_chat_template")
    return {**({"chat_template": custom} if custom else {}), **config.data.get("apply_chat_template_kwargs", {})}


def render(template: Template, messages: Iterable[Message], **options: object) -> str:
    """The text of `messages` and the opening of the response."""
    return template.apply_chat_template(_text_only(messages), tokenize=False, add_generation_prompt=True, **options)


def render_later(template: Template, messages: Iterable[Message], **options: object) -> str:
    """All that follows the text of a response: the end of its turn, `messages` and the opening of the next."""
    turns, earlier = _text_only(messages), [QUESTION, {"role": "assistant", "content": MARK}]
    # Some templates read only contents that are in parts.
    if any(isinstance(turn.get("content"), list) for turn in turns):
        earlier = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in earlier]
    _, found, text = render(template, earlier + turns, **options).partition(MARK)
    if not found:
        raise ValueError(
            "This chat template rewrites earlier turns when a new one is added, so a turn cannot be rendered "
            "alone. Encode the turn with self.tokenizer."
        )
    return text


def after_end_token(tokenizer: PreTrainedTokenizerBase, tokens: list[int], last: int | None) -> list[int]:
    """The `tokens` of `render_later`, less the end token if the response has it: as its `last`, or if that is None."""
    # Some templates put a space before it.
    end = next((place for place, token in enumerate(tokens) if tokenizer.decode([token]).strip()), 0)
    has_ended = last == tokens[end] if last is not None else tokens[end] in tokenizer.added_tokens_decoder
    return tokens[end + 1 :] if has_ended else tokens


def _text_only(messages: Iterable[Message]) -> list[Message]:
    if isinstance(messages, str | Mapping):
        raise TypeError(f"Expected a list of messages, got one {type(messages).__name__}.")
    turns = list(messages)
    for turn in turns:
        parts = turn.get("content")
        if parts is not None and not isinstance(parts, str) and any(part["type"] != "text" for part in parts):
            raise ValueError(
                "apply_chat_template handles text only, since other content needs more tokens than the template "
                "gives it. For a prompt with pictures, call self.encode(row)."
            )
    return turns
