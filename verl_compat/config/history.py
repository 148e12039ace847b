"""A key's history in words, for `verl-compat explain` and the checker."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from verl_compat.catalog import KNOWN_RELEASES, config_files, config_keys, span
from verl_compat.config import decisions
from verl_compat.config.composition import VerlFolder, compose
from verl_compat.config.moves import home, spellings
from verl_compat.config.removals import gone_decision
from verl_compat.config.schema import Schema

_CURATED = {name.key for row in decisions.SPELLINGS for name in row} | {*decisions.CONVERTED, *decisions.NOTES}


def known_keys() -> list[str]:
    """Every key that a release has, or that a decision names."""
    return sorted(config_keys.all_keys().keys() | (_CURATED - config_keys.sections()))


def history(key: str) -> list[str]:
    """The releases, defaults and decisions of a key or a section. Empty if it is unknown."""
    if not (key in config_keys.sections() or key in config_keys.all_keys() or key in _CURATED):
        return other_configs_with(key)
    return [*_presence(key), *_decisions(key), *other_configs_with(key)]


def other_configs_with(key: str) -> list[str]:
    """Which of the configs beside the trainer's, such as those for SFT, have ``key``."""
    having: dict[str, list[str]] = {}
    for release in KNOWN_RELEASES:
        for folder, name in sorted(set(config_files.entry_points(release).values())):
            if not name.endswith("ppo_trainer") and compose((VerlFolder(release, folder),), name).declares(key):
                having.setdefault(name, []).append(release)
    return [f"{name}.yaml has it in {span(releases)}." for name, releases in having.items()]


def keys_without_decision() -> list[str]:
    """The keys that a release dropped, and of which `decisions.py` says nothing."""
    missing = set()
    for old, new in pairwise(KNOWN_RELEASES):
        for variant in config_keys.VARIANTS:
            after = Schema(new, "megatron" if "megatron" in variant else "fsdp", "async" in variant)
            for key in config_keys.defaults(old, variant):
                is_kept = after.declares(key) or after.is_free_form(key) or home(key, after) != key
                if not (is_kept or _has_decision(key)):
                    missing.add(key)
    return sorted(missing)


def _has_decision(key: str) -> bool:
    is_kept = key.endswith("._target_") or decisions.is_always_read(key)
    return is_kept or key in decisions.CONVERTED or gone_decision(key) is not None


def _presence(key: str) -> Iterator[str]:
    if key in config_keys.sections():
        having = [r for r in KNOWN_RELEASES if any(k.startswith(f"{key}.") for k in config_keys.defaults(r))]
        yield f"A section in {span(having)}."
    seen: dict[str, dict[str, set[str]]] = {}
    for variants, releases, default in config_keys.rows(key):
        for variant in variants:
            seen.setdefault(repr(default), {}).setdefault(variant, set()).update(releases)
    for default, by_variant in seen.items():
        # The fully async configs extend the plain ones, so they are named only where they differ.
        plain = {name: span(releases) for name, releases in by_variant.items() if "async" not in name}
        if len(plain) == 2 and len(set(plain.values())) == 1:
            yield f"Default {default} in {plain['fsdp']}."
        elif plain:
            yield from (f"Default {default} in {where} ({name} config)." for name, where in plain.items())
        else:
            yield f"Default {default} in {span(set().union(*by_variant.values()))} (fully async config)."


def _decisions(key: str) -> Iterator[str]:
    for name in spellings(key):
        where = _where(name.live)
        yield f"verl reads it as {name.key} {where}." if where else f"{name.key} is read by no release."
    if key in decisions.CONVERTED:
        yield decisions.CONVERTED[key]
    if key in decisions.NOTES:
        yield decisions.NOTES[key]
    if gone := gone_decision(key):
        yield f"Where it is missing: {gone.advice}"
    if decisions.is_always_read(key):
        yield "Where the YAML lacks it, it can be added with a plus."
    for unread in decisions.UNREAD:
        if unread.key == key:
            yield f"It has no effect {_where(unread.where)}. {unread.advice}"
    for value in decisions.VALUES:
        if value.key == key:
            where = _where(value.works) or "before 0.4.1"
            yield f"{', '.join(value.values)}: only {where}. {value.advice}"
    for meaning in decisions.MEANINGS:
        if meaning.key == key:
            yield f"{', '.join(map(str, meaning.values)) or 'Any value'}: from {meaning.since}, {meaning.how}."


def _where(condition: str) -> str:
    """A condition in words. Empty if it never holds."""
    places = []
    for alternative in condition.split("|") if condition != decisions.NEVER else ():
        terms = alternative.split()
        bounds = " ".join(term for term in terms if not term.isalpha())
        words = [f"in {span(r for r in KNOWN_RELEASES if Schema(r).meets(bounds))}"] if bounds else []
        words += [f"with the {term} workers" for term in terms if term in ("legacy", "engine")]
        words += [f"under {term}" for term in terms if term in ("fsdp", "megatron")]
        words += ["with rollout.mode=async" for term in terms if term == "async"]
        places.append(" ".join(words) or "in every release")
    return ", and ".join(places)
