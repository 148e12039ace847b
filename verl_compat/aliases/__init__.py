"""Makes the import paths of other verl releases work on this one. Nothing happens until ``install()``."""

from __future__ import annotations

import sys

from verl_compat.aliases import propagation
from verl_compat.aliases.finder import AliasFinder
from verl_compat.detection import detect

__all__ = ["install", "uninstall"]


def install() -> None:
    """Supply what the installed verl lacks, here and in the workers of a later ``ray.init``.

    A name that verl has is never replaced. Calling this again does nothing.
    """
    detect()
    if not _finders():
        AliasFinder().attach()
        propagation.start()


def uninstall() -> None:
    """Undo ``install()``. Objects that were already imported stay valid."""
    for finder in _finders():
        finder.detach()
        propagation.stop()


def _finders() -> list[AliasFinder]:
    return [finder for finder in sys.meta_path if isinstance(finder, AliasFinder)]
