"""The releases that a project declares, and its ``[tool.verl-compat]`` table."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.catalog import KNOWN_RELEASES, RELEASES, parse_release, span
from verl_compat.check.files import patterns, read_text
from verl_compat.check.findings import Releases, Source, UnreadableError, parse_rules
from verl_compat.check.pins import DECLARING_FILE, Pin, load_toml, pins_in
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_OPTIONS = {"verl": str, "paths": dict, "select": list, "ignore": list, "exclude": list, "aliases": bool}


@dataclass
class Settings:
    root: Path
    declared: Releases = frozenset()
    paths: list[tuple[GitIgnoreSpec, Releases]] = field(default_factory=list)
    select: frozenset[str] = frozenset()
    ignore: frozenset[str] = frozenset()
    exclude: GitIgnoreSpec | None = None
    aliases: bool = False
    #: The table names the releases, so the pin of verl does not matter.
    has_range: bool = False
    pins: list[Pin] = field(default_factory=list)
    unreadable: dict[Path, UnreadableError] = field(default_factory=dict)
    #: It has a table or a pin of verl, and so stands for the folders below it.
    is_stated: bool = False

    def range_of(self, file: Path) -> Releases:
        """The releases on which ``file`` is ever loaded."""
        matches = (releases for spec, releases in reversed(self.paths) if self._matches(spec, file))
        return next(matches, frozenset(KNOWN_RELEASES))

    def excludes(self, file: Path) -> bool:
        return self.exclude is not None and self._matches(self.exclude, file)

    def _matches(self, spec: GitIgnoreSpec, file: Path) -> bool:
        return spec.match_file(file.relative_to(self.root))


class SettingsFinder:
    """Gives each folder the settings of the nearest one, up to the repository's top, that says anything."""

    def __init__(self) -> None:
        self._found: dict[Path, Settings] = {}
        self.own = cache(_read)

    def of(self, folder: Path) -> Settings:
        if folder not in self._found:
            is_top = folder.parent == folder or (folder / ".git").exists()
            own = self.own(folder)
            self._found[folder] = own if own.is_stated or is_top else self.of(folder.parent)
        return self._found[folder]

    def found(self) -> list[Settings]:
        return list(self._found.values())


def parse_range(text: str) -> Releases:
    """The releases in ``>=0.7.1,<0.9``, in a list such as ``0.6.1,0.9.1``, or ``all``."""
    if text.strip() == "all":
        return frozenset(RELEASES)
    if not re.search("[<>=]", text):
        return frozenset(map(parse_release, text.split(",")))
    try:
        releases = _within(text.strip().removeprefix("verl"))
    except ValueError:
        raise ConfigError(f"{text!r} is not a range of releases. Write one like '>=0.7.1,<0.9'.") from None
    if not releases:
        raise ConfigError(f"No known verl release is in {text!r}. The known ones are {span(KNOWN_RELEASES)}.")
    return releases.intersection(RELEASES) or releases


def _within(specifier: str) -> Releases:
    from packaging.specifiers import SpecifierSet

    return frozenset(SpecifierSet(specifier).filter(KNOWN_RELEASES))


def _read(folder: Path) -> Settings:
    settings = Settings(folder)
    table: dict[str, Any] = {}
    for file in (folder / name for name in _declaring_files(folder)):
        try:
            source, document = Source(file, read_text(file)), None
            if file.suffix == ".toml":
                document = load_toml(source.text) if "verl" in source.text.lower() else {}
                table = _validated(document.get("tool", {}).get("verl-compat", {}))
                settings = _with_table(settings, table)
            settings.pins += pins_in(source, document)
        except (ValueError, TypeError, AttributeError, UnreadableError) as error:
            if file.suffix == ".toml" or not isinstance(error, UnreadableError):
                raise ConfigError(f"{str(file)!r}: {error}") from error
            settings.unreadable[file] = error
    of_verl = [pin.releases for pin in settings.pins if pin.package == "verl"]
    settings.declared = settings.declared or frozenset().union(*of_verl)
    settings.is_stated = bool(table or of_verl)
    return settings


def _declaring_files(folder: Path) -> list[str]:
    try:
        names = os.listdir(folder)
        inner = os.listdir(folder / "requirements") if os.path.isdir(folder / "requirements") else []
        return sorted(filter(DECLARING_FILE.fullmatch, [*names, *(f"requirements/{name}" for name in inner)]))
    except OSError:
        return []


def _validated(table: dict[str, Any]) -> dict[str, Any]:
    for name, value in table.items():
        if name not in _OPTIONS:
            raise ConfigError(f"[tool.verl-compat] has no option {name!r}. It takes {', '.join(_OPTIONS)}.")
        if not isinstance(value, _OPTIONS[name]):
            raise ConfigError(f"tool.verl-compat.{name} must be a {_OPTIONS[name].__name__}, not {value!r}.")
    return table


def _with_table(settings: Settings, table: dict[str, Any]) -> Settings:
    return replace(
        settings,
        declared=parse_range(table["verl"]) if "verl" in table else frozenset(),
        has_range="verl" in table,
        paths=[(patterns([path]), parse_range(str(text))) for path, text in table.get("paths", {}).items()],
        select=parse_rules(map(str, table.get("select", ()))),
        ignore=parse_rules(map(str, table.get("ignore", ()))),
        exclude=patterns(map(str, table["exclude"])) if "exclude" in table else None,
        aliases=table.get("aliases", False),
    )
