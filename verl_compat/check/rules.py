"""The rules by name. An error fails on the releases that it names; a warning needs a person's judgement."""

from __future__ import annotations

from collections.abc import Iterable

from verl_compat.errors import ConfigError

UNREADABLE = "unreadable-file"
UNCHECKED = "unchecked"

SEVERITIES = {
    "missing-module": "error",
    "missing-name": "error",
    "missing-member": "error",
    "call-arguments": "error",
    "override-arguments": "error",
    "ray-actor": "error",
    "shifted-argument": "warning",
    "uncalled-override": "warning",
    "skipped-constructor": "warning",
    "changed-contract": "warning",
    "broken-contract": "error",
    "transformers": "warning",
    "config-read": "error",
    "named-key": "warning",
    "missing-entry-point": "error",
    "missing-config": "error",
    "search-path": "warning",
    "moved-key": "error",
    "removed-key": "error",
    "inert-key": "error",
    "override-prefix": "error",
    "invalid-value": "error",
    "changed-meaning": "warning",
    UNCHECKED: "warning",
    UNREADABLE: "error",
}


def parse_rules(words: Iterable[str]) -> frozenset[str]:
    """The rules that ``words`` name, each of which may be a list with commas."""
    names = frozenset(name for word in words for name in word.replace(",", " ").split())
    if unknown := names - SEVERITIES.keys():
        raise ConfigError(f"There is no rule {min(unknown)!r}. The rules are {', '.join(SEVERITIES)}.")
    return names
