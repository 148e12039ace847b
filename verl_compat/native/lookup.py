"""Finds and loads names in the installed verl: stable names, and paths that a user's program or config gives.

Only the place is ever remembered. Keeping the object would keep a mock after its patch has ended.
"""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from verl_compat.catalog import history, span
from verl_compat.catalog.stable_names import STABLE_NAMES, is_ours as is_ours, is_present
from verl_compat.detection import detect
from verl_compat.errors import UnavailableError
from verl_compat.native.probes import exists as exists, installed_api as installed_api


def first_present(paths: Iterable[str]) -> str | None:
    """The first of ``paths`` that gives something with the installed verl."""
    # Probed, not tried: a missing dependency must come through as itself, not as a missing name.
    verl = installed_api()
    return next((path for path in paths if is_present(path, verl)), None)


def releases_of(*paths: str) -> str:
    return span(history.releases_with_any(paths))


def load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(module), name) if name else import_module(module)


def find_stable(name: str) -> str:
    if (path := first_present(STABLE_NAMES[name])) is None:
        raise unavailable(name, STABLE_NAMES[name])
    return path


def load_stable(name: str) -> Any:
    return load(find_stable(name))


def unavailable(name: str, paths: Iterable[str]) -> UnavailableError:
    advice = "Nor has any other release. Check the spelling with `verl-compat explain`."
    if releases := releases_of(*paths):
        advice = f"It is in {releases}. Install one of those, or test verl_compat.has({name!r}) first."
    return UnavailableError(f"verl {detect().version} has no {name}. {advice}")
