"""What became of the names that went away: curated in ``data/decisions.yaml``, derived in ``data/moves.txt``.

The curated ones are read from the generated ``data/decisions.json``, which spares each start the import of PyYAML.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from verl_compat.catalog.releases import DATA, KNOWN_RELEASES, previous
from verl_compat.catalog.stable_names import STABLE_NAMES
from verl_compat.catalog.stored import StoredRelease, api

_CURATED = json.loads((DATA / "decisions.json").read_bytes())


def _paths(text: str) -> Iterator[str]:
    for word in text.split():
        module, colon, names = word.partition(":")
        yield from (module + colon + name for name in names.split(","))


def _section(name: str) -> dict[str, str]:
    return {path: value for paths, value in _CURATED[name].items() for path in _paths(paths)}


# The sections of decisions.yaml that are not about one release. It describes them.
SAME_CONTRACT = _section("same contract")
#: The places to look, in order, as in the table of stable names.
ALIASES: dict[str, tuple[str, ...]] = {
    path: tuple(place for word in words.split() for place in STABLE_NAMES.get(word, (word,)))
    for path, words in (SAME_CONTRACT | _section("aliases")).items()
}
ADVICE = _section("advice")
RECIPE_RPCS: list[str] = _CURATED["recipe worker methods"]
JOB_FAULTS: list[dict[str, Any]] = _CURATED["job faults"]
OVERRIDE_FAULTS: list[dict[str, str]] = _CURATED["override faults"]
GONE_NAMES = _section("transformers names")
GONE_METHODS = _section("tokenizer methods")


class Decision(NamedTuple):
    release: str
    path: str
    kind: str  # identical, changed or gone
    successor: str | None = None
    note: str = ""
    #: Only the order of the parameters after the first has changed.
    same_by_keyword: bool = False

    def __str__(self) -> str:
        successor = f" {self.successor.replace(':', '.')}" if self.successor not in (None, self.path) else ""
        if self.kind == "identical":
            return f"{self.release} moved it to{successor}." if successor else f"{self.release} kept its meaning."
        if self.kind == "gone":
            return f"{self.release} removed it. {self.note}"
        return f"{self.release} {'replaced it with' if successor else 'changed it'}{successor}. {self.note}"


@cache
def rows() -> dict[tuple[str, str], Decision]:
    """The decisions as they are written down, by release and path."""
    moves = (line.split() for line in (DATA / "moves.txt").read_text("utf-8").splitlines())
    table = {(release, old): Decision(release, old, "identical", new) for release, old, new in moves}
    for release, entries in _CURATED.items():
        for entry in entries if release in KNOWN_RELEASES else ():
            kind = next(kind for kind in ("identical", "changed", "gone") if kind in entry)
            successor, note = (entry[kind], "") if kind == "identical" else (entry.get("use"), entry[kind])
            for path in _paths(entry["paths"]):
                table[release, path] = Decision(
                    release, path, kind, successor, note, entry.get("same by keyword", False)
                )
    return table


def decision(path: str, release: str) -> Decision | None:
    """What ``release`` did with the definition at ``path``, if it moved, changed or removed it."""
    if own := rows().get((release, path)):
        return own
    module, _, name = path.partition(":")
    if "." in name or release == KNOWN_RELEASES[0] or api(release).find(path):
        return None
    if not api(previous(release)).find(path):
        return None
    while module:
        if wide := rows().get((release, module)):
            if wide.kind != "identical":
                return wide._replace(path=path)
            if name and api(release).find(successor := f"{wide.successor}:{name}"):
                return wide._replace(path=path, successor=successor)
        module = module.rpartition(".")[0]
    return None


def public_definitions(module: str, release: str) -> Iterator[str]:
    """The paths of the classes, functions and constants that ``module`` itself defines."""
    for name, spec in StoredRelease(release).names(module).items():
        own = not spec.startswith(("= ", "foreign")) and (spec != "value" or name.isupper())
        if own and "." not in name and not name.startswith("_"):
            yield f"{module}:{name}"


def departures() -> Iterator[tuple[str, str]]:
    """Each release with each module and public definition that it no longer has."""
    for older, newer in pairwise(KNOWN_RELEASES):
        for module in StoredRelease(older).modules():
            paths = (module, *public_definitions(module, older))
            yield from ((newer, path) for path in paths if not api(newer).find(path))


def without_decision() -> list[tuple[str, str]]:
    return [(release, path) for release, path in departures() if decision(path, release) is None]
