"""`verl-compat run --like`."""

from __future__ import annotations

from collections.abc import Sequence

from verl_compat.catalog.maths import KEY, parse_like
from verl_compat.errors import ConfigError


def check_like(text: str, arguments: Sequence[str]) -> str:
    """The maths that `--like` names."""
    like = parse_like(text)
    for word in filter(_sets_key, arguments):
        if parse_like(word.partition("=")[2].strip("'\"")) != like:
            raise ConfigError(f"--like {like} and {word} disagree. Keep one of them.")
    return like


def with_override(arguments: list[str], release: str, *, after: Sequence[str]) -> list[str]:
    """Hydra wants all overrides side by side, so ours follows the others."""
    if any(map(_sets_key, arguments)):
        return arguments
    place = max((place + 1 for place, word in enumerate(arguments) if word in after), default=len(arguments))
    return [*arguments[:place], f"++{KEY}={release}", *arguments[place:]]


def _sets_key(word: str) -> bool:
    return word.lstrip("+").startswith(f"{KEY}=")
