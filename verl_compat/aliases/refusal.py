"""The error for a path that has no stand-in."""

from __future__ import annotations

from verl_compat.aliases.resolve import in_package
from verl_compat.catalog import history, span
from verl_compat.catalog.releases import KNOWN_RELEASES
from verl_compat.catalog.stored import api
from verl_compat.catalog.verdicts import rows
from verl_compat.detection import detect
from verl_compat.errors import UnavailableError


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
    changes = [verdict for verdict in history.fate(path) if verdict.kind != "identical"]
    if past := [verdict for verdict in changes if KNOWN_RELEASES.index(verdict.release) <= now]:
        return " ".join(map(str, past))
    forerunners = [
        row
        for row in rows().values()
        if row.kind == "changed" and row.successor == path and ":" in path and api(release).find(row.path)
    ]
    return " ".join(f"Here, see {row.path.replace(':', '.')}: {row}" for row in forerunners[:1])
