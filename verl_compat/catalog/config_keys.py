"""The config keys, defaults and dataclass fields of each release, as `matrix/read_config.py` read them.

Keys are dotted, and defaults keep their `${...}` interpolations. Results are shared: do not change them.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from verl_compat.catalog.releases import DATA, in_order, read_ranges

VARIANTS = ("fsdp", "megatron", "fully_async", "fully_async_megatron")
_ONLY_VERL = ("actor_rollout_ref.", "async_training.", "custom_reward_function.", "ray_kwargs.")


def all_keys() -> Mapping[str, object]:
    """Every key that any release has."""
    return _table("config_keys.json")


def is_only_verl(key: str) -> bool:
    """Other tools have a ``trainer`` and a ``data`` section too."""
    return key.startswith(_ONLY_VERL) or (key.count(".") >= 2 and key in all_keys())


@cache
def defaults(release: str, variant: str | None = None) -> Mapping[str, Any]:
    """The keys of one of the ``VARIANTS``, or of all. Empty if the release's wheel lacks that config."""
    if variant is None:
        return {key: value for name in reversed(VARIANTS) for key, value in defaults(release, name).items()}
    return {
        key: default
        for key, rows in _table("config_keys.json").items()
        for variants, ranges, default in rows
        if release in read_ranges(ranges) and variant in variants.split()
    }


def rows(key: str) -> Iterator[tuple[list[str], tuple[str, ...], object]]:
    """Each default that ``key`` has had, as (variants, releases, default)."""
    for variants, ranges, default in _table("config_keys.json").get(key, ()):
        yield variants.split(), _in_order(ranges), default


def all_defaults(key: str) -> list[object]:
    """Each default that ``key`` has had, in any release."""
    return [default for _, _, default in rows(key)]


def releases_with(key: str, variant: str | None = None) -> set[str]:
    """The releases that have ``key`` in one of the ``VARIANTS``, or in any."""
    return {r for variants, releases, _ in rows(key) if variant in (None, *variants) for r in releases}


@cache
def sections() -> frozenset[str]:
    """Every key that holds other keys in some release."""
    parents = {key.rpartition(".")[0] + "." for key in all_keys() if "." in key}
    return frozenset(key[:at] for key in parents for at, letter in enumerate(key) if letter == ".")


def releases_with_field(dataclass: str, field: str) -> set[str]:
    """The releases whose config class of that name takes ``field``."""
    ranges = _table("config_fields.json").get(f"{dataclass}.{field}")
    return set(read_ranges(ranges) if ranges else ())


@cache
def _in_order(ranges: str) -> tuple[str, ...]:
    return tuple(in_order(read_ranges(ranges)))


@cache
def _table(name: str) -> dict[str, Any]:
    return json.loads((DATA / name).read_bytes())
