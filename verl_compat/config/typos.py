"""Keys that no release has, and that look like one of verl's."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from verl_compat.catalog import config_keys
from verl_compat.config.decisions import ALWAYS_READ, ASYNC_SECTIONS, LIKE, OWN_SECTION, is_always_read
from verl_compat.config.report import Change
from verl_compat.config.schema import Schema
from verl_compat.config.state import TranslationState

_LIKENESS = 0.75  # save_frequency is 0.78 like save_freq
_LONGEST_KEY = 200  # the search is quadratic in this
_MOST_SEARCHES = 1000


class Typo(Change):
    """A key that is like a known one, so that it is probably misspelt. It may also be the project's own."""


def is_typo(change: Change) -> bool:
    return isinstance(change, Typo)


def near_key(key: str, known: Iterable[str]) -> str | None:
    """The one of ``known`` that differs from ``key`` in a single part, and little there."""
    parts = key.split(".")
    others: dict[int, list[str]] = {}
    for candidate in (name.split(".") for name in known if name.count(".") == len(parts) - 1):
        places = [place for place, part in enumerate(parts) if part != candidate[place]]
        if len(places) == 1:
            others.setdefault(places[0], []).append(candidate[places[0]])
    for place in sorted(others, reverse=True) if len(key) <= _LONGEST_KEY else ():
        for near in get_close_matches(parts[place], others[place], 1, _LIKENESS):
            return ".".join([*parts[:place], near, *parts[place + 1 :]])
    return None


def suggestion(key: str, target: Schema) -> str:
    """A sentence for the user who wrote ``key``, which no release has."""
    near = near_key(key, target.defaults) or near_key(key, config_keys.all_keys())
    return f"Did you mean {near}?" if near else "Check the spelling."


def report_typo(state: TranslationState, key: str, text: str) -> None:
    origin = state.origin(key)
    state.changes.append(Typo(origin, "invalid", f"{origin} {text}", lost=True))


def report_typos(state: TranslationState, added: set[str]) -> None:
    """`build` needs no plus, so Hydra's own refusal of a misspelt key never comes. ``added`` had a plus."""
    target = state.target
    unknown = [
        key
        for key in state.given
        if key in state.values and key not in added and key not in config_keys.all_keys() and not target.declares(key)
        if not (target.is_free_form(key) or target.field(key) or key.startswith(ASYNC_SECTIONS))
        if key not in ALWAYS_READ and key.partition(".")[0] != OWN_SECTION
    ]
    added_later = (key for key in config_keys.all_keys() if is_always_read(key))
    known = [*target.defaults, *added_later, LIKE] if unknown else []
    for key in unknown[:_MOST_SEARCHES]:
        near = near_key(key, known)
        # Beside the key that it is like, it is most likely the project's own.
        if near and (near not in state.given or key in state.explicit):
            text = f"is not a key of verl {target.release}. Did you mean {near}? Add a key of your own with +{key}=..."
            report_typo(state, key, text)
