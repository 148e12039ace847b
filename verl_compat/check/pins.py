"""What a project's requirements say of verl and of the packages that verl limits."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from verl_compat.catalog import KNOWN_RELEASES, RELEASES, span
from verl_compat.check.findings import Releases, Source

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

DECLARING_FILE = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|environment\.ya?ml|\.gitmodules|(.*requirements|constraints).*\.txt", re.I
)

_CLAUSE = r"(?:[<>]=?|[=~!]=)[ \t]*v?\d[\w.*+]*"
_BY_VERSION = re.compile(
    rf"""(?:^|["'=])[ \t-]*(\w[\w.-]*)(?:\[[\w, -]*\])?[ \t(]*({_CLAUSE}(?:[ \t]*,[ \t]*{_CLAUSE})*)[ )]*(;?)""",
    re.MULTILINE,
)
_BY_ADDRESS = re.compile(
    r"""(?<![^\s"'=])verl(?:\[[\w, -]*\])? *@[^,"'\n]*"""
    r"""|(?:git\+|^[ \t-]*https?:|-e |url = )(?:[^\s"']*[/=])?verl(?=(\.git|/)?([\s@#[]|$)|/archive/|-\d)[^\s"']*""",
    re.IGNORECASE | re.MULTILINE,
)
_TAG = re.compile(r"(?:@ ?v?|/v|verl-)(\d+\.\d+\.\d+)(?=$|[\s#;]|\.zip|\.tar|-py)")


class Pin(NamedTuple):
    source: Source
    offset: int
    package: str
    #: Empty if an address or a path stands in their place.
    versions: str

    @property
    def releases(self) -> Releases:
        """Those of verl that it allows."""
        with suppress(ValueError):
            return frozenset(_specifier(self.versions).filter(KNOWN_RELEASES) if self.versions else ())
        return frozenset()


def load_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        from tomllib import loads
    else:
        from tomli import loads
    return loads(text)


def pins_in(source: Source, document: dict[str, Any] | None) -> Iterator[Pin]:
    """``document`` is the content of a pyproject.toml."""
    if document is None:
        text = source.text.replace("\r", "\n")
        yield from _pins(source, re.sub(r"(?<!\S)#.*", lambda comment: " " * len(comment[0]), text))
        return
    for written, meant in _toml_requirements(document):
        place = re.search(rf"(?m)^[^#\n]*?({re.escape(written)})", source.text)
        yield from (pin._replace(offset=place.start(1) if place else 0) for pin in _pins(source, meant))


def _pins(source: Source, text: str) -> Iterator[Pin]:
    for match in _BY_VERSION.finditer(text):
        package = match[1].lower().replace("_", "-")
        if package == "verl" or not match[3]:  # A marker may leave it out where verl is installed.
            yield Pin(source, match.start(1), package, match[2])
    for match in _BY_ADDRESS.finditer(text):
        tag = _TAG.search(match[0])
        yield Pin(source, match.start(), "verl", f"=={tag[1]}" if tag else "")


def _toml_requirements(document: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """How each begins in the file, and how pip would spell it. Groups without verl may be for other installs."""
    project, tool = document.get("project", {}), document.get("tool", {})
    groups = {**project.get("optional-dependencies", {}), **document.get("dependency-groups", {})}
    with_verl = [group for group in groups.values() if any(re.match(r"(?i)verl(?![\w-])", str(line)) for line in group)]
    yield from ((str(line), str(line)) for group in (project.get("dependencies", []), *with_verl) for line in group)
    for name, given in (tool.get("poetry", {}).get("dependencies", {}) | tool.get("uv", {}).get("sources", {})).items():
        table = given if isinstance(given, dict) else {"version": given} if isinstance(given, str) else {}
        if version := table.get("version"):
            version = re.sub(r"^[~^](0\.\d+)(\S*)", r">=\1\2,==\1.*", version)
            yield f"{name} =", name + "==" * version[0].isdigit() + version
        elif name == "verl" and "index" not in table:
            yield f"{name} =", f"verl @ {table.get('tag') or table.get('rev') or table.get('url', '')}"


def check(pins: list[Pin], releases: Releases, is_chosen: bool) -> None:
    """For the pins of one folder. ``is_chosen`` says that the user named the releases, whatever the pin of verl is."""
    by_package: dict[str, list[Pin]] = {}
    for pin in pins:
        by_package.setdefault(pin.package, []).append(pin)
    for pin in by_package.pop("verl", []):
        if not is_chosen and pin.releases.isdisjoint(RELEASES):
            what = f"verl{pin.versions}" if pin.versions else "a commit, a branch or a folder of verl"
            problem = f"The project installs {what}, and only the releases {span(RELEASES)} were checked"
            pin.source.add_unchecked(pin.offset, "verl", problem).advice = "Name the ones that you mean with --verl."
    for release in releases if by_package else ():
        for package, limit, why in _limits(release):
            # Several pins of one package are for several installs, and one that fits is enough.
            found = by_package.get(package, [])
            for pin in found if not any(_overlap(one.versions, limit) for one in found) else ():
                problem = f"`{package}{pin.versions}` does not fit verl, which needs {package}{limit},"
                pin.source.add(pin.offset, "pin-conflict", package, [release], problem, why)


def _limits(release: str) -> Iterator[tuple[str, SpecifierSet, str]]:
    from packaging.requirements import Requirement

    from verl_compat.catalog import neighbours

    for package, bound in neighbours.required(release).items():
        yield package, bound.specifier, "pip cannot install the two together."
    for known in neighbours.breaks(release, {need.name for need in neighbours.needs(release)}):
        bound = Requirement(known.requirement)
        yield bound.name, bound.specifier, f"With another version, {known.cause}."


def _overlap(versions: str, limit: SpecifierSet) -> bool:
    """If any version is in both, one is that either names, or that lies just above such a one or below them all."""
    with suppress(ValueError):
        both = _specifier(versions) & limit
        named = [clause.version.removesuffix(".*") for clause in both]
        above = [f"{one}.0.0.1" for one in named if one.replace(".", "").isdecimal()]
        return any(both.contains(one, prereleases=True) for one in ("0", *named, *above))
    return True


def _specifier(versions: str) -> SpecifierSet:
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(versions)
