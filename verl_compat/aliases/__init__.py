"""Makes the import paths of other verl releases work on this one. Nothing happens until ``install()``."""

from __future__ import annotations

import os
import sys
import warnings

from verl_compat.aliases import propagation
from verl_compat.aliases.finder import AliasFinder
from verl_compat.aliases.source import CARRIED, SOURCE, Source
from verl_compat.catalog.releases import parse_release, read_ranges, span
from verl_compat.detection import detect
from verl_compat.errors import ConfigError, VerlCompatWarning

__all__ = ["install", "uninstall"]


def install(source: str | None = None) -> None:
    """Supply what the installed verl lacks, here and in the workers of a later ``ray.init``.

    Without ``source``, a name that verl has is never replaced. With it, a trainer that was written for that
    release gets its contracts and its config: see docs/upgrading.md. Calling this again does nothing.
    """
    detect()
    release = _release_to_carry(source) if source else os.environ.get(SOURCE)
    if not _finders():
        AliasFinder().attach()
        propagation.start()
    if release and not _finders()[0].source:
        os.environ[SOURCE] = release
        _finders()[0].keep_contracts_of(release)


def uninstall() -> None:
    """Undo ``install()``. Objects that were already imported stay valid."""
    for finder in _finders():
        finder.detach()
        propagation.stop()
        os.environ.pop(SOURCE, None)


def _release_to_carry(source: str) -> str | None:
    release, earlier = parse_release(source), os.environ.get(SOURCE)
    if earlier and earlier != release:
        raise ConfigError(f"This program already has the contracts of verl {earlier}. It cannot have {release}'s too.")
    if release == detect().release:
        return None
    if not Source(release).can_be_carried:
        warnings.warn(
            f"The program gets the import paths of verl {release}, and the contracts of {detect().version}. "
            f"Contracts are carried only from {span(read_ranges(CARRIED))} to 0.8.0 and later. "
            f"`verl-compat check --from {release}` lists what changed.",
            VerlCompatWarning,
            stacklevel=3,
        )
        return None
    if not earlier and propagation.ray_is_running():
        raise ConfigError("Ray's workers would not get the older contracts. Call aliases.install() before ray.init().")
    return release


def _finders() -> list[AliasFinder]:
    return [finder for finder in sys.meta_path if isinstance(finder, AliasFinder)]
