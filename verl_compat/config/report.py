"""What a translation hands back, and how dropped settings reach the user."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from verl_compat.config.display import printable
from verl_compat.errors import ConfigError, VerlCompatWarning

Kind = Literal["moved", "split", "removed", "invalid", "meaning", "default", "inert"]


class SettingError(ConfigError):
    """The setting or section ``key`` is wrong, and the others may be right."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.key, self.message = key, printable(message)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Change:
    """Something that happened to the setting ``key``, named as the user wrote it."""

    key: str
    kind: Kind
    message: str
    #: The setting is dropped: the target cannot give it its effect.
    lost: bool = False
    #: The keys that hold the value now, if they are others.
    to: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", printable(self.message))

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Translation:
    config: Any
    changes: list[Change]


@dataclass(frozen=True)
class TranslatedOverrides:
    overrides: list[str]
    changes: list[Change]


def announce_dropped(changes: Sequence[Change], strict: bool) -> None:
    """Raises with ``strict``, and otherwise warns the caller of the public function that calls this."""
    messages = [change.message for change in changes if change.lost]
    if messages and strict:
        advice = "Change or remove what is named above. To go on without its effect, pass strict=False."
        raise ConfigError("\n".join([*messages, advice]))
    for message in messages:
        warnings.warn(message, VerlCompatWarning, stacklevel=3)
