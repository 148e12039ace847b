"""`verl-compat run --like`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from verl_compat.catalog import RELEASES, parse_release, span
from verl_compat.catalog.maths import KEY, describe_differences
from verl_compat.detection import detect
from verl_compat.errors import ConfigError


def check_release(text: str, arguments: Sequence[str]) -> str:
    """The release that `--like` names."""
    release = parse_release(text)
    if release not in RELEASES:
        raise ConfigError(f"--like knows the maths of verl {span(RELEASES)}, and not of {release}.")
    for word in filter(_sets_key, arguments):
        if parse_release(word.partition("=")[2].strip("'\"")) != release:
            raise ConfigError(f"--like {release} and {word} disagree. Keep one of them.")
    return release


def with_override(arguments: list[str], release: str, *, after: Sequence[str]) -> list[str]:
    """Hydra wants all overrides side by side, so ours follows the others."""
    if any(map(_sets_key, arguments)):
        return arguments
    place = max((place + 1 for place, word in enumerate(arguments) if word in after), default=len(arguments))
    return [*arguments[:place], f"++{KEY}={release}", *arguments[place:]]


def other_maths(source: str | None, like: str | None, arguments: Sequence[str]) -> list[str]:
    """The one warning for a job that has not chosen whose numbers it wants."""
    if source is None or like or any(map(_sets_key, arguments)):
        return []
    message = describe_differences(source, detect().release)
    return [re.sub(rf"\+{re.escape(KEY)}=", "--like ", message)] if message else []


def reach(release: str) -> str:
    """For a program of the user's own, since we cannot see how it trains."""
    return (
        f"--like {release} applies to verl_compat.run, verl_compat.Workers and the trainers that --from carries. "
        "Other code that calls verl's own trainer or workers keeps the installed release's maths."
    )


def _sets_key(word: str) -> bool:
    return word.lstrip("+").startswith(f"{KEY}=")
