"""The committed names of every release: how they are written down, and read back one module at a time.

``data/api.txt`` has a paragraph for each module. Its first line is the module and its releases, and each
other line has some names, their releases and their spec, with tabs between. Releases are written as ranges
(``0.6.0-0.7.1``), left open where they reach the newest, so that adding a release touches only what changed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache

from verl_compat.catalog.api import Api
from verl_compat.catalog.releases import DATA, parse_release, read_ranges, write_ranges
from verl_compat.catalog.source import SourceTree


class StoredRelease:
    def __init__(self, release: str) -> None:
        self.release = release

    def modules(self) -> list[str]:
        return [module for module in _paragraphs() if self.has_module(module)]

    def has_module(self, module: str) -> bool:
        return self.release in _releases_with(module)

    def names(self, module: str) -> Mapping[str, str]:
        return _names(module, self.release)


@cache
def api(release: str) -> Api:
    """The names of a catalogued release."""
    return Api(StoredRelease(parse_release(release)))


def all_modules() -> Collection[str]:
    """The modules of any release."""
    return _paragraphs().keys()


def dump(trees: Mapping[str, SourceTree]) -> str:
    """The text of ``data/api.txt`` for these releases, oldest first."""
    order = list(trees)
    homes = defaultdict(list)
    for release, tree in trees.items():
        for module in tree.modules():
            homes[module].append(release)
    paragraphs = []
    for module, releases in sorted(homes.items()):
        seen = defaultdict(list)
        for release in releases:
            for name, spec in trees[release].names(module).items():
                seen[name, spec].append(release)
        rows = defaultdict(list)
        for (name, spec), where in sorted(seen.items()):
            shared = spec.removesuffix(name) if spec.endswith(f":{name}") else spec
            rows[write_ranges(where, order), shared].append(name)
        lines = [f"{' '.join(names)}\t{ranges}\t{spec}" for (ranges, spec), names in rows.items()]
        paragraphs.append("\n".join([f"{module}\t{write_ranges(releases, order)}", *lines]))
    return "\n\n".join(paragraphs) + "\n"


@cache
def _paragraphs() -> dict[str, tuple[str, str]]:
    paragraphs = {}
    for paragraph in (DATA / "api.txt").read_text("utf-8").rstrip("\n").split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        module, ranges = heading.split("\t")
        paragraphs[module] = ranges, body
    return paragraphs


@cache
def _releases_with(module: str) -> frozenset[str]:
    return read_ranges(_paragraphs()[module][0]) if module in _paragraphs() else frozenset()


@cache
def _names(module: str, release: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for releases, specs in _rows(module):
        if release in releases:
            found.update(specs)
    return found


@cache
def _rows(module: str) -> list[tuple[frozenset[str], dict[str, str]]]:
    rows = (line.split("\t") for line in _paragraphs().get(module, ("", ""))[1].splitlines())
    # A re-export under its own name is stored without that name, so that many share a line.
    return [
        (read_ranges(ranges), {name: spec + name if spec.endswith(":") else spec for name in names.split()})
        for names, ranges, spec in rows
    ]
