"""The versions of the packages beside verl, read without importing them."""

from __future__ import annotations

from importlib import metadata

from packaging.version import InvalidVersion, Version


def version_of(package: str) -> Version | None:
    """None if it is not installed, or if its metadata is damaged."""
    try:
        return Version(metadata.version(package) or "")
    except (metadata.PackageNotFoundError, InvalidVersion, KeyError):
        return None


def at_least(package: str, *release: int) -> bool:
    """False if it is not installed. A build such as 0.11.0+cu129 or 5.0.0rc1 counts as its release."""
    return (version := version_of(package)) is not None and version.release >= release


def older_than(package: str, *release: int) -> bool:
    """False if it is not installed."""
    return (version := version_of(package)) is not None and version.release < release
