"""One translation under way: the settings as they stand, where each came from, and the report so far."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from verl_compat.catalog import config_keys
from verl_compat.config.decisions import Meaning
from verl_compat.config.interpolation import has_reference, resolve
from verl_compat.config.report import Change, Kind
from verl_compat.config.schema import Schema
from verl_compat.config.tree import Flat, Opaque

# With fewer keys than this, the settings were written one by one, and each is meant.
_WHOLE_CONFIG = 100


@dataclass
class TranslationState:
    values: Flat
    source: Schema | None
    target: Schema
    #: Keys that are meant even at their default value, which those of a copied config file are not.
    explicit: frozenset[str] = frozenset()
    changes: list[Change] = field(default_factory=list)
    #: The user's key for each key that the translation wrote.
    origins: dict[str, str] = field(default_factory=dict)
    #: The values of the keys that were taken out and have no successor.
    dropped: Flat = field(default_factory=dict)
    #: The decision behind each change that says that a value means something else.
    meanings: dict[Change, Meaning] = field(default_factory=dict)
    retracted: set[tuple[str, str]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.given = dict(self.values)

    @property
    def is_copy(self) -> bool:
        """Whether the settings are a copy of a whole config."""
        return len(self.given) >= _WHOLE_CONFIG

    def origin(self, key: str) -> str:
        return self.origins.get(key, key)

    def value(self, key: str) -> Any:
        """What ``key`` comes to on the target, set or not."""
        own = {key: self.values[key] if key in self.values else self.target.defaults.get(key)}
        # A reference may name a key that has moved since.
        return resolve(key, ChainMap(own, self.values, self.given, self.target.defaults))  # type: ignore[arg-type]

    def value_among(self, key: str, values: tuple[object, ...]) -> object:
        """The value of ``key``, or one of those that it sweeps, if ``values`` has it. Otherwise None."""
        value = self.value(key) if key in self.values else None
        return next((v for v in (value.choices if isinstance(value, Opaque) else [value]) if v in values), None)

    def is_readable(self, key: str) -> bool:
        """False for a sweep, or a reference whose value is only known when the job starts."""
        value = self.value(key)
        return not (isinstance(value, Opaque) or has_reference(value))

    def write(self, key: str, value: object, because_of: str) -> None:
        if key not in self.values:
            self.origins[key] = self.origin(because_of)
        self.values[key] = value

    def drop(self, key: str) -> None:
        self.dropped[self.origin(key)] = self.value(key)
        del self.values[key]

    def report(self, key: str, kind: Kind, text: str, *, lost: bool = False, to: tuple[str, ...] = ()) -> Change:
        origin = self.origin(key)
        self.changes.append(Change(origin, kind, f"{origin} {text}", lost, to))
        return self.changes[-1]

    def retract_move(self, key: str) -> None:
        """Takes back the report that a setting moved to ``key``, which the target turned out not to have."""
        self.retracted.add((self.origin(key), key))

    def is_default(self, key: str) -> bool:
        """Whether the user's value only repeats a default of the release that it was written for."""
        origin = self.origin(key)
        written = self.given.get(origin, self.values[key])
        if isinstance(written, Opaque):
            return written.deletes
        return written in self._defaults_of(origin, any_release=has_reference(written))

    def is_chosen(self, key: str) -> bool:
        """Whether the user set ``key`` on purpose, and did not only copy its default."""
        return key in self.values and (key in self.explicit or not self.is_default(key))

    def _defaults_of(self, key: str, any_release: bool) -> Iterator[object]:
        rows = list(config_keys.rows(key))
        # What the fully async configs set in the common keys is a choice, such as bypass_mode, and no default.
        rows = [row for row in rows if "async" not in row[0][0]] or rows
        if self.source and not any_release:
            own = [row for row in rows if self.source.release in row[1]]
            rows = [row for row in own if self.source.backend in row[0]] or own or rows
        tables = [config_keys.defaults(releases[0], variants[0]) for variants, releases, _ in rows]
        for table in tables:
            yield table[key]
            # A default that refers to another key, as it is in a config that has been resolved.
            yield resolve(key, ChainMap({key: table[key]}, self.given, table))  # type: ignore[arg-type]
