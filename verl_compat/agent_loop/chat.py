"""Chat templating that gives the same tokens on every release."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

# Stands for the conversation so far. Some templates refuse one that has no user's turn.
EARLIER_TURNS = [{"role": "user", "content": ""}]


def render(template: Any, messages: Iterable[Mapping[str, Any]], continuation: bool, **options: Any) -> str:
    """The text of `messages` and the opening of the reply; for a `continuation`, without the template's preamble."""
    if isinstance(messages, str | Mapping):
        raise TypeError(f"Expected a list of messages, got one {type(messages).__name__}.")
    turns = list(messages)
    for turn in turns:
        parts = turn.get("content")
        if parts is not None and not isinstance(parts, str) and any(part["type"] != "text" for part in parts):
            raise ValueError(
                "apply_chat_template handles text only, since other content needs more tokens than the template "
                "gives it. Encode these messages with self.processor."
            )
    if not continuation:
        return template.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, **options)
    before = template.apply_chat_template(EARLIER_TURNS, tokenize=False, add_generation_prompt=False, **options)
    whole = render(template, EARLIER_TURNS + turns, False, **options)
    if not whole.startswith(before):
        raise ValueError(
            "This chat template rewrites earlier turns when a new one is added, so a turn cannot be rendered "
            "alone. Encode the turn with self.tokenizer."
        )
    return whole[len(before) :]
