"""Follows a name across the catalogued releases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from verl_compat.catalog.decisions import Decision, decision, public_definitions, rows
from verl_compat.catalog.releases import KNOWN_RELEASES, RELEASES, in_order, previous, read_ranges
from verl_compat.catalog.source import SourceTree
from verl_compat.catalog.stable_names import is_present
from verl_compat.catalog.stored import StoredRelease, all_modules, api


def to_path(dotted: str) -> str:
    """``verl.a.b.Name`` as ``verl.a.b:Name``, split after the longest module that any release has."""
    if ":" in dotted:
        return dotted
    module = dotted
    while "." in module and module not in all_modules():
        module = module.rpartition(".")[0]
    return module if module == dotted else f"{module}:{dotted[len(module) + 1 :]}"


@cache
def releases_with(path: str) -> tuple[str, ...]:
    return tuple(release for release in KNOWN_RELEASES if api(release).find(path))


def releases_with_any(paths: Iterable[str]) -> list[str]:
    """The releases that programs run on and that have one of ``paths``, which may be ours."""
    paths = tuple(paths)
    return [release for release in RELEASES if any(is_present(path, api(release)) for path in paths)]


def nearest_with(path: str, release: str) -> str | None:
    """The release closest to ``release`` that has ``path``; of two, the older."""
    place = KNOWN_RELEASES.index
    return min(releases_with(path), key=lambda other: abs(place(other) - place(release)), default=None)


def nearest_release(root: Path) -> str:
    """The release whose modules are most like those of the verl under ``root``."""
    present = set(SourceTree(root).modules())
    return min(
        KNOWN_RELEASES,
        key=lambda release: len(present.symmetric_difference(StoredRelease(release).modules())),
    )


def lineage(definition: str) -> list[str]:
    """``definition``, and then the paths where other releases define the same thing."""
    found = [definition]
    for path in found:
        found += [twin for twin in _twins().get(path, ()) if twin not in found]
    return found


def fate(path: str) -> list[Decision]:
    """The decisions on what ``path`` gives, wherever it was defined, oldest first."""
    homes = dict.fromkeys(symbol.path for release in KNOWN_RELEASES if (symbol := api(release).find(path)))
    paths = dict.fromkeys(twin for home in homes or [path] for twin in lineage(home))
    return [found for release in KNOWN_RELEASES for twin in paths if (found := decision(twin, release))]


def equivalent(path: str, release: str) -> str | None:
    """Where ``release`` has what ``path`` means, with the same contract; None if it has no such thing."""
    if api(release).find(path):
        return path
    return next((twin for twin in equivalents(path, release) if api(release).find(twin)), None)


def equivalents(path: str, release: str) -> list[str]:
    """The paths to try for ``path`` on an install that lacks it and is like ``release``."""
    reference = nearest_with(path, release)
    symbol = api(reference).find(path) if reference else None
    if reference is None or symbol is None or symbol.kind == "foreign":
        return []
    ends = in_order([reference, release])
    steps = read_ranges(f"{ends[0]}-{ends[-1]}") - {ends[0]}
    twins = lineage(symbol.path)
    between = [found for step in steps for twin in twins if (found := decision(twin, step))]
    if any(found.kind != "identical" for found in between):
        return []
    if any(
        found.successor == found.path for found in between
    ):  # a decision says that it is the same, whatever its signature
        return twins
    return [twin for twin in twins if _same_call(reference, symbol.path, release, twin)]


def _same_call(release: str, path: str, other_release: str, other_path: str) -> bool:
    """Whether a call that both accept gives each argument to the same parameter."""
    ours, theirs = api(release).find(path), api(other_release).find(other_path)
    if ours and theirs and (ours.kind == "actor") != (theirs.kind == "actor"):
        return False
    signatures = api(release).signature(path), api(other_release).signature(other_path)
    positional = [
        [name for name, parameter in signature.parameters.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        for signature in signatures
        if signature is not None
    ]
    return all(len(set(names)) == 1 for names in zip(*positional, strict=False))


@cache
def _twins() -> dict[str, list[str]]:
    twins = defaultdict(list)
    for row in rows().values():
        if row.kind != "identical":
            continue
        for path in [row.path] if ":" in row.path else public_definitions(row.path, previous(row.release)):
            found = decision(path, row.release)
            if found and found.kind == "identical" and found.successor:
                twins[path].append(found.successor)
                twins[found.successor].append(path)
    return dict(twins)
