"""Jobs that cannot work although each key has its right name: the catalog's job faults, and keys left at `???`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from verl_compat.catalog.decisions import JOB_FAULTS
from verl_compat.catalog.releases import read_ranges
from verl_compat.check.findings import Releases, Source
from verl_compat.check.launch.keys import Launch, schema_of
from verl_compat.config.moves import spellings
from verl_compat.config.translation import schema_for
from verl_compat.config.tree import Flat, Opaque, lineage

if TYPE_CHECKING:
    from verl_compat.config.composition import Composition


def _names(key: str) -> list[str]:
    return [name.key for name in spellings(key)] or [key]


_BY_KEY = {
    name: row
    for row in JOB_FAULTS
    for key in row.get("keys", "").split()
    for name in _names(f"{row.get('under', '')}.{key}".lstrip("."))
}


def check_program(source: Source, module: str, offset: int, line: int, given: set[str], releases: Releases) -> None:
    """``given`` has the keys of its overrides, and `*` if there may be more."""
    for row in (row for row in JOB_FAULTS if row.get("program") == module):
        where = releases & read_ranges(row["where"])
        is_avoided = "without" in row and not given.isdisjoint(["*", *row["without"]])
        if where and not is_avoided and re.search(row.get("script", ""), source.text):
            source.add(offset, row["rule"], module, where, f"`{module}` {row['problem']}", row["advice"], line)


def check_settings(source: Source, launch: Launch) -> None:
    given = launch.around | {setting.key: setting.value for setting in launch.settings}
    for setting in {setting.key: setting for setting in launch.settings}.values():
        # The key itself, or an option whose value is a dict.
        row = next(filter(None, map(_BY_KEY.get, lineage(setting.key.replace("-", "_")))), None)
        if row is None or setting.offset < 0 or not _is_among(setting.value, row.get("values")):
            continue
        if "nearly" in row and not _is_nearly(str(setting.value), row["nearly"]):
            continue
        where = []
        for release in launch.releases:
            found = launch.compositions.get(release)
            schema = schema_of(found, given, release) if found else schema_for(given, release, launch.config_name)
            values = {**(found.own_values if found else {}), **given}
            is_met = all(_hold(row.get("with", {}), values)) and not any(_hold(row.get("without", {}), values))
            where += [release] if is_met and schema.meets(row["where"]) else []
        if where:
            place = setting.offset, row["rule"], setting.key
            source.add(*place, where, f"`{setting.key}` {row['problem']}", row["advice"], setting.statement_line)


def check_mandatory(source: Source, launch: Launch, offset: int, line: int) -> None:
    """For a job whose arguments are all known. A section that is switched off needs no values."""
    given = {name: setting.value for setting in launch.settings for name in _names(setting.key)}
    for release, found in launch.compositions.items():
        for key in _unset(found):
            switches = (given.get(f"{name}.enable", found.values.get(f"{name}.enable", True)) for name in lineage(key))
            if given.keys().isdisjoint(lineage(key)) and all(switch is True for switch in switches):
                problem = f"`{key}` has no value, so the job stops with MissingMandatoryValue"
                source.add(offset, "missing-value", key, [release], problem, "Set it, for example to vllm.", line)


@lru_cache(64)
def _unset(composition: Composition) -> list[str]:
    return [key for key, value in composition.values.items() if value == "???" and key.endswith(".rollout.name")]


def _is_nearly(text: str, words: list[str]) -> bool:
    """A quite different word may be the project's own."""
    return text not in words and re.sub(r"\W", "", unicodedata.normalize("NFKC", text).lower()) in words


def _hold(conditions: Mapping[str, object], values: Flat) -> Iterable[bool]:
    for key, wanted in conditions.items():
        yield any(_is_among(values.get(name), None if wanted == "any" else [wanted]) for name in _names(key))


def _is_among(value: object, wanted: list[object] | None) -> bool:
    """With None, whether it is set at all."""
    choices = value.choices if isinstance(value, Opaque) else (value,)
    return any(one is not None and one is not False if wanted is None else one in wanted for one in choices)
