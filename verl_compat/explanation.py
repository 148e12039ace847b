"""Tells the history of a name or a config key in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache

from verl_compat.aliases.resolve import in_package, is_known, resolves_on
from verl_compat.catalog import KNOWN_RELEASES, RELEASES, history, span
from verl_compat.catalog.decisions import ALIASES, SAME_CONTRACT, public_definitions
from verl_compat.catalog.history import releases_with_any
from verl_compat.catalog.stable_names import STABLE_NAMES, is_ours
from verl_compat.catalog.stored import all_modules, api
from verl_compat.config.history import history as key_history, known_keys
from verl_compat.installed.lookup import FEATURES, paths_of

_LONGEST_NAME = 300  # the search for near names is quadratic in this


def explain(name: str) -> dict[str, list[str]]:
    """Lines of history under a heading for each thing that ``name`` may mean. Empty if it is unknown."""
    name = name.strip().removeprefix("verl_compat.")
    found = {}
    if name in STABLE_NAMES or name in FEATURES:
        found[f"verl_compat.{name}" if name in STABLE_NAMES else f"feature {name}"] = list(_stable(name))
    owner, dot, member = name.partition(".")
    paths = [history.to_path(name), *(f"{path}{dot}{member}" for path in _definitions().get(owner, ()))]
    found |= {path.replace(":", "."): list(_path(path)) for path in paths if is_known(path)}
    key = name.lstrip("+~").partition("=")[0]
    if lines := key_history(key):
        found[f"config key {key}"] = lines
    return found


def near_names(name: str) -> list[str]:
    if len(name) > _LONGEST_NAME:
        return []
    keys = known_keys()
    dotted = [path.replace(":", ".") for paths in _definitions().values() for path in paths]
    near = get_close_matches(name, {*STABLE_NAMES, *FEATURES, *_definitions(), *all_modules(), *dotted, *keys}, 5, 0.8)
    # The right name in the wrong place is as common as a typo.
    last = f".{name.rpartition('.')[2]}"
    return list(dict.fromkeys([*near[:3], *(other for other in (*dotted, *keys) if other.endswith(last))]))[:6]


def _stable(name: str) -> Iterator[str]:
    paths = paths_of(name)
    left = releases_with_any(paths)
    for path in paths:
        served = [release for release in releases_with_any([path]) if release in left]
        left = [release for release in left if release not in served]
        if served:
            yield f"{span(served)}: {'supplied by verl_compat' if is_ours(path) else path.replace(':', '.')}"


def _path(path: str) -> Iterator[str]:
    catalogued = in_package(path)
    shapes = defaultdict(list)
    for release in history.releases_with(catalogued):
        symbol = api(release).find(catalogued)
        assert symbol is not None
        signature = str(api(release).signature(catalogued) or "").replace("Ellipsis", "...")
        home = f", from {symbol.path.replace(':', '.')}" if symbol.path != catalogued else ""
        shapes[f"{'function' if symbol.kind == 'def' else symbol.kind}{signature}{home}"].append(release)
    yield from (f"{span(releases)}: {shape}" for shape, releases in shapes.items())
    if not shapes:
        yield "In no wheel: it was only ever in verl's source repository."
    yield from map(str, history.fate(catalogued))
    if aliased := [release for release in RELEASES if not api(release).find(path) and resolves_on(path, release)]:
        yield f"With aliases.install() it also imports on {span(aliased)}."
    if stable := next((name for name, paths in STABLE_NAMES.items() if path in paths), SAME_CONTRACT.get(path)):
        yield f"Stable name: verl_compat.{stable}"


@cache
def _definitions() -> dict[str, list[str]]:
    """The paths that define each bare name."""
    paths = (
        path for release in KNOWN_RELEASES for module in all_modules() for path in public_definitions(module, release)
    )
    by_name = defaultdict(list)
    for path in dict.fromkeys((*paths, *ALIASES)):
        by_name[path.partition(":")[2]].append(path)
    return dict(by_name)
