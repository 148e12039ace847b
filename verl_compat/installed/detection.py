"""Finds the installed verl without importing it."""

from __future__ import annotations

import os
import sys
import warnings
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.releases import KNOWN_RELEASES, RELEASES
from verl_compat.errors import UnavailableError, VerlCompatWarning

if TYPE_CHECKING:
    from packaging.version import Version


class Installation:
    """The verl that ``import verl`` gives: its ``version``, and the ``path`` of its package folder."""

    def __init__(self, path: Path, version: Version) -> None:
        self.path = path
        self.version = version

    def __repr__(self) -> str:
        return f"<verl {self.version} at {self.path}>"

    @cached_property
    def release(self) -> str:
        """The catalogued release that this install is most like."""
        if str(self.version) in KNOWN_RELEASES:
            return str(self.version)
        # One development version spans hundreds of commits, and forks number themselves.
        from verl_compat.catalog.history import nearest_release

        return nearest_release(self.path.parent)


def detect() -> Installation:
    """The installed verl. Raises UnavailableError if there is none."""
    return _installation(_package_folder())


def _package_folder() -> str:
    # Distribution metadata is no help: forks install verl under other names, and a checkout has none.
    spec = getattr(sys.modules.get("verl"), "__spec__", None) or find_spec("verl")
    if spec is not None and spec.origin is not None and spec.submodule_search_locations:
        return spec.submodule_search_locations[0]
    found = ""
    if spec is not None:
        place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        found = f" `import verl` finds {place}, which is not verl's package."
    raise UnavailableError(
        f"verl is not installed for {sys.executable}.{found} "
        f"`verl-compat doctor` prints the pip line that installs it.",
        name="verl",
    )


@cache
def _installation(folder: str) -> Installation:
    from packaging.version import InvalidVersion, Version  # here, so that importing us needs only the standard library

    file = Path(folder, "version", "version")
    try:
        version = Version(file.read_text("utf-8-sig"))
    except (OSError, UnicodeError, InvalidVersion) as error:
        message = f"Cannot read verl's version from {file}: {error}. Restore that file, or reinstall verl."
        raise UnavailableError(message, name="verl") from error
    # Ray passes its workers' output on to the driver, which has had the warning.
    if version.release[:3] > Version(RELEASES[-1]).release and "RAY_RAYLET_PID" not in os.environ:
        warnings.warn(
            f"verl {version} is newer than {RELEASES[-1]}, the last release that verl_compat knows. Names are "
            "probed and may well work, but changes of meaning since then go unnoticed. Upgrade verl_compat.",
            VerlCompatWarning,
            stacklevel=3,
        )
    return Installation(Path(folder), version)
