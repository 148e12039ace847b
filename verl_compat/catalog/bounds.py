"""The limits that each release's wheel declares for other packages."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from verl_compat.catalog.releases import DATA

if TYPE_CHECKING:
    from packaging.requirements import Requirement


def required(release: str) -> dict[str, Requirement]:
    """Those that pip enforces. Empty for a version that is no catalogued release."""
    return _read("bounds.txt", release)


def of_extras(release: str) -> dict[str, Requirement]:
    """Those of the extras, such as `verl[vllm]`, which pip enforces only if the extra was asked for."""
    return _read("extra_bounds.txt", release)


def python(release: str) -> Requirement | None:
    return _read("python.txt", release).get("python")


def allows(release: str, package: str, version: str) -> bool:
    bound = required(release).get(package)
    return bound is None or bound.specifier.contains(version)


@cache
def _read(name: str, release: str) -> dict[str, Requirement]:
    from packaging.requirements import Requirement

    rows = (line.split() for line in (DATA / name).read_text("utf-8").splitlines())
    return {bound.name: bound for first, *bounds in rows if first == release for bound in map(Requirement, bounds)}
