"""The `${...}` references between settings. OmegaConf resolves them for real; this only follows them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import yaml

_KEY = r"\.*[\w-]+(?:\.[\w-]+)*"
_REFERENCE = re.compile(rf"(?<!\\)\$\{{\s*(?P<select>oc\.select:\s*)?(?P<key>{_KEY})\s*(?P<end>[}},\[])")
_WHOLE = re.compile(rf"\$\{{\s*(?:oc\.select:\s*)?(?P<key>{_KEY})\s*(?:,(?P<fallback>.*))?\}}")
_MAX_HOPS = 16


def has_reference(value: object) -> bool:
    return isinstance(value, str) and "${" in value


def absolute(reference: str, holder: str) -> str:
    """The key that ``reference`` names when the key ``holder`` holds it."""
    name = reference.lstrip(".")
    levels = len(reference) - len(name)
    return ".".join([*holder.split(".")[:-levels], name]) if levels else name


def referent(value: object, holder: str) -> str | None:
    """The key that ``value`` stands for, if it is one reference and nothing else."""
    match = _WHOLE.fullmatch(value) if isinstance(value, str) else None
    return absolute(match["key"], holder) if match else None


def resolve(key: str, values: Mapping[str, Any]) -> Any:
    """The value of ``key`` with plain references followed. What cannot be followed stays text."""
    value = values.get(key)
    for _ in range(_MAX_HOPS):
        match = _WHOLE.fullmatch(value) if isinstance(value, str) else None
        if not match:
            break
        other = absolute(match["key"], key)
        if other in values:
            key, value = other, values[other]
        elif match["fallback"] is None:
            break
        elif has_reference(match["fallback"]):
            value = match["fallback"].strip()
        else:
            try:
                return yaml.safe_load(match["fallback"][:200])
            except (yaml.YAMLError, ValueError):
                break
    return value


def repoint(
    value: object, old_holder: str, holder: str, home: Callable[[str], str], dropped: Mapping[str, object]
) -> object:
    """``value`` with each reference naming its key's ``home``, or replaced by a ``dropped`` key's value."""
    if isinstance(value, list):
        # A list is a level of its own, which relative references count.
        return [repoint(item, f"{old_holder}.0", f"{holder}.0", home, dropped) for item in value]
    if isinstance(value, dict):
        return {
            name: repoint(item, f"{old_holder}.{name}", f"{holder}.{name}", home, dropped)
            for name, item in value.items()
        }
    if not isinstance(value, str) or not has_reference(value):
        return value
    if (whole := referent(value, old_holder) or "") in dropped:
        return dropped[whole]

    def follow(match: re.Match[str]) -> str:
        key = absolute(match["key"], old_holder)
        if key in dropped and match["end"] == "}":
            return str(dropped[key])
        if absolute(match["key"], holder) == home(key):
            return match[0]
        return f"${{{match['select'] or ''}{home(key)}{match['end']}"

    return _REFERENCE.sub(follow, value)
