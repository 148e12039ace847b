"""The YAML files and Hydra entry points of each release, as `matrix/read_config_files.py` read them.

A file is named by its path below `verl/`, without `.yaml`. Results are shared: do not change them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from verl_compat.catalog.releases import DATA, read_ranges

TRAINER = "trainer/config"
#: The entry that holds a file's `# @package` header.
PACKAGE = "@package"


class EntryPoint(NamedTuple):
    """What a module gives to `hydra.main`."""

    folder: str
    config_name: str


@cache
def values(file: str, release: str) -> Mapping[str, Any]:
    """The dotted keys that the file itself sets, its `defaults` list among them. Empty if there is no such file."""
    rows = _table()["files"].get(file, {}).items()
    return {key: value for ranges, some in rows if release in read_ranges(ranges) for key, value in some.items()}


@cache
def files(release: str) -> frozenset[str]:
    return frozenset(file for file, rows in _table()["files"].items() if any(release in read_ranges(r) for r in rows))


@cache
def entry_points(release: str) -> Mapping[str, EntryPoint]:
    """By module."""
    modules = _table()["entry points"].items()
    return {name: EntryPoint(*at) for name, rows in modules for r, at in rows.items() if release in read_ranges(r)}


@cache
def _table() -> dict[str, dict[str, dict[str, Any]]]:
    return json.loads((DATA / "config_files.json").read_bytes())
