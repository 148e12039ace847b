"""The releases that a project declares, and its ``[tool.verl-compat]`` table."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.catalog import KNOWN_RELEASES, RELEASES, parse_release, span
from verl_compat.check.files import patterns, read_text
from verl_compat.check.findings import Releases, UnreadableError, parse_rules
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_OPTIONS = {"verl": str, "paths": dict, "select": list, "ignore": list, "exclude": list, "aliases": bool}
_DECLARING_FILE = re.compile(r"pyproject\.toml|setup\.(py|cfg)|requirements.*\.txt")
_CLAUSE = r"(?:[<>]=?|[=~!]=)[ \t]*\d[\w.*+]*"
_REQUIREMENT = re.compile(
    rf"""^(?:[^#\n]*?["'=])?[ \t]*verl(?:\[[\w, -]*\])?[ \t(]*({_CLAUSE}(?:[ \t]*,[ \t]*{_CLAUSE})*)""",
    re.MULTILINE | re.IGNORECASE,
)


@dataclass
class Settings:
    root: Path
    declared: Releases = frozenset()
    paths: list[tuple[GitIgnoreSpec, Releases]] = field(default_factory=list)
    select: frozenset[str] = frozenset()
    ignore: frozenset[str] = frozenset()
    exclude: GitIgnoreSpec | None = None
    aliases: bool = False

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

    def of(self, folder: Path) -> Settings:
        if folder not in self._found:
            is_top = folder.parent == folder or (folder / ".git").exists()
            self._found[folder] = _read(folder) or (Settings(folder) if is_top else self.of(folder.parent))
        return self._found[folder]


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


def _read(folder: Path) -> Settings | None:
    table: dict[str, Any] = {}
    declared: set[str] = set()
    for file in (folder / name for name in _declaring_files(folder)):
        try:
            text = read_text(file)
            if file.suffix == ".toml" and "verl" in text.lower():
                document = _load_toml(text)
                table = _validated(document.get("tool", {}).get("verl-compat", {}))
                text = "\n".join(_toml_requirements(document))
            for clauses in _REQUIREMENT.findall(text):
                declared |= _within(clauses)
            if table:
                return _settings(folder, table, declared)
        except (ValueError, TypeError, AttributeError, UnreadableError) as error:
            if file.suffix == ".toml":
                raise ConfigError(f"{str(file)!r}: {error}") from error
    return Settings(folder, frozenset(declared)) if declared else None


def _declaring_files(folder: Path) -> list[str]:
    """pyproject.toml comes last, so that its table is read with all that the others declare."""
    try:
        return sorted(filter(_DECLARING_FILE.fullmatch, os.listdir(folder)), reverse=True)
    except OSError:
        return []


def _load_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        from tomllib import loads
    else:
        from tomli import loads
    return loads(text)


def _toml_requirements(document: dict[str, Any]) -> Iterator[str]:
    project = document.get("project", {})
    groups = {**project.get("optional-dependencies", {}), **document.get("dependency-groups", {})}
    for group in (project.get("dependencies", []), *groups.values()):
        yield from map(str, group)
    poetry = document.get("tool", {}).get("poetry", {}).get("dependencies", {}).get("verl")
    if version := poetry.get("version") if isinstance(poetry, dict) else poetry:
        pinned = f"=={version}" if version[0].isdigit() else version
        yield "verl" + re.sub(r"^[~^](\d+\.\d+)(\S*)", r">=\1\2,==\1.*", pinned)


def _validated(table: dict[str, Any]) -> dict[str, Any]:
    for name, value in table.items():
        if name not in _OPTIONS:
            raise ConfigError(f"[tool.verl-compat] has no option {name!r}. It takes {', '.join(_OPTIONS)}.")
        if not isinstance(value, _OPTIONS[name]):
            raise ConfigError(f"tool.verl-compat.{name} must be a {_OPTIONS[name].__name__}, not {value!r}.")
    return table


def _settings(folder: Path, table: dict[str, Any], declared: Iterable[str]) -> Settings:
    return Settings(
        folder,
        parse_range(table["verl"]) if "verl" in table else frozenset(declared),
        [(patterns([path]), parse_range(str(text))) for path, text in table.get("paths", {}).items()],
        parse_rules(map(str, table.get("select", ()))),
        parse_rules(map(str, table.get("ignore", ()))),
        patterns(map(str, table["exclude"])) if "exclude" in table else None,
        table.get("aliases", False),
    )
