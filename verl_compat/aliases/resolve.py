"""Decides what stands in for a path that a verl lacks. Nothing here imports verl."""

from __future__ import annotations

from collections.abc import Iterator

from verl_compat.catalog import history, span
from verl_compat.catalog.api import Api
from verl_compat.catalog.decisions import ALIASES, public_definitions, rows
from verl_compat.catalog.releases import KNOWN_RELEASES
from verl_compat.catalog.stable_names import FULLY_ASYNC, RECIPE, is_ours, is_present
from verl_compat.catalog.stored import all_modules, api
from verl_compat.errors import UnavailableError
from verl_compat.installed.detection import detect


class Resolver:
    """For the verl that ``present`` describes, which is most like ``release``."""

    def __init__(self, present: Api, release: str) -> None:
        self.present = present
        self.release = release

    def name(self, path: str) -> str | None:
        """The path to load in place of ``module:Name``; None if nothing means the same."""
        packaged = in_package(path)
        listed = ALIASES.get(packaged) or (
            packaged,
            *history.equivalents(packaged, self.release),
            _in_recipe(packaged),
        )
        return next((place for place in listed if is_present(place, self.present)), None)

    def has_anything_of(self, module: str) -> bool:
        """Whether something that ``module`` or a submodule defines has a stand-in."""
        inside = f"{in_package(module)}."
        if self.twin(module):
            return True
        modules = {*all_modules(), *(path.partition(":")[0] for path in ALIASES)}
        return any(self.name(path) for other in modules if f"{other}.".startswith(inside) for path in _defined(other))

    def moved_module(self, module: str) -> str | None:
        """The module that ``module`` became or came from, if it can stand in whole."""
        stand_ins = {path: self.name(path) for path in _defined(in_package(module))}
        homes = {place.partition(":")[0] for place in stand_ins.values() if place}
        home = self.twin(module) or (homes.pop() if len(homes) == 1 else None)
        if home is None or is_ours(home):
            return None
        if any(api(release).find(home) for release in history.releases_with(module)):
            return None  # they once stood side by side, so only some names moved
        for path, place in stand_ins.items():
            there = f"{home}:{path.partition(':')[2]}"
            # The real module would hand out its own object, whatever we have decided for this name.
            if self.present.find(there) and place != there:
                return None
        return home

    def twin(self, module: str) -> str | None:
        """``module`` on the other side of the move between ``recipe`` and the package."""
        both = (in_package(module), _in_recipe(module))
        return next((other for other in both if other != module and self.present.find(other)), None)


def resolves_on(path: str, release: str) -> bool:
    """Whether ``path`` imports on the wheel of ``release`` once aliases are installed."""
    resolver = Resolver(api(release), release)
    module = path.partition(":")[0]
    if not api(release).find(module) and not resolver.has_anything_of(module):
        return False
    if path == module or api(release).find(path) or resolver.name(path):
        return True
    submodule = path.replace(":", ".")
    return is_known(submodule) and resolver.has_anything_of(submodule)


def is_known(path: str) -> bool:
    """Whether any verl has had this module, or this name as one of its own."""
    path = in_package(path)
    if any(listed == path or f"{listed.partition(':')[0]}.".startswith(f"{path}.") for listed in ALIASES):
        return True
    return any((symbol := api(release).find(path)) and symbol.kind != "foreign" for release in KNOWN_RELEASES)


def in_package(path: str) -> str:
    return _swap(path, RECIPE, FULLY_ASYNC)


def _in_recipe(path: str) -> str:
    return _swap(path, FULLY_ASYNC, RECIPE)


def _swap(path: str, old: str, new: str) -> str:
    return new + path[len(old) :] if f"{path}.".startswith((f"{old}.", f"{old}:")) else path


def _defined(module: str) -> Iterator[str]:
    yield from (path for path in ALIASES if path.startswith(f"{module}:"))
    for release in history.releases_with(module):
        yield from public_definitions(module, release)


class UnavailableModuleError(UnavailableError, ModuleNotFoundError):
    """Also a ModuleNotFoundError, so that a program's own guards still catch it."""


def refusal(path: str) -> UnavailableError:
    catalogued = in_package(path)
    releases = history.releases_with(catalogued)
    dotted = path.replace(":", ".")
    where = f"It is in {span(releases)}." if releases else "It was only ever in verl's source repository."
    advice = _advice(catalogued) or f"Install such a release, or test verl_compat.has({dotted!r}) first."
    error = UnavailableError if ":" in path else UnavailableModuleError
    # No name= here: with it, `from package import module` would swap this text for Python's own.
    return error(f"verl {detect().version} has no {dotted}, and nothing that means the same. {where} {advice}")


def _advice(path: str) -> str:
    release = detect().release
    now = KNOWN_RELEASES.index(release)
    changes = [change for change in history.fate(path) if change.kind != "identical"]
    if past := [change for change in changes if KNOWN_RELEASES.index(change.release) <= now]:
        return " ".join(map(str, past))
    forerunners = [
        row
        for row in rows().values()
        if row.kind == "changed" and row.successor == path and ":" in path and api(release).find(row.path)
    ]
    return " ".join(f"Here, see {row.path.replace(':', '.')}: {row}" for row in forerunners[:1])
