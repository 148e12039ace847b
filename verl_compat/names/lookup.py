"""Finds and loads stable names.

Only the place is ever remembered. Keeping the object would keep a mock after its patch has ended.
"""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from verl_compat import probes
from verl_compat.catalog import RELEASES, span
from verl_compat.catalog.stored import api
from verl_compat.detection import detect
from verl_compat.errors import UnavailableError
from verl_compat.names.table import STABLE_NAMES


def is_ours(path: str) -> bool:
    return path.startswith("verl_compat.")


def first_present(paths: Iterable[str]) -> str | None:
    """The first of ``paths`` that the installed verl has, or that is ours."""
    # Probed, not tried: a missing dependency must come through as itself, not as a missing name.
    detect()
    return next((path for path in paths if is_ours(path) or probes.exists(path)), None)


def releases_with_any(paths: Iterable[str]) -> list[str]:
    """The releases on which ``first_present`` finds something."""
    paths = tuple(paths)
    return [release for release in RELEASES if any(is_ours(path) or api(release).find(path) for path in paths)]


def load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(module), name) if name else import_module(module)


def load_stable(name: str) -> Any:
    path = first_present(STABLE_NAMES[name])
    if path is None:
        raise unavailable(name, STABLE_NAMES[name])
    return load(path)


def unavailable(name: str, paths: Iterable[str]) -> UnavailableError:
    advice = "Nor has any other release. Check the spelling with `verl-compat explain`."
    if releases := span(releases_with_any(paths)):
        advice = f"It is in {releases}. Install one of those, or test verl_compat.has({name!r}) first."
    return UnavailableError(f"verl {detect().version} has no {name}. {advice}")
