"""Asks the installed verl's source what it has. Nothing is imported, so a missing dependency changes no answer."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from verl_compat.catalog.api import Api
from verl_compat.catalog.source import SourceTree
from verl_compat.detection import detect


def installed_api() -> Api:
    return _api(detect().path.parent)


def exists(path: str) -> bool:
    """Whether there is a ``verl.a.b``, ``verl.a.b:Name`` or ``verl.a.b:Class.member``."""
    return installed_api().find(path) is not None


def takes(path: str, parameter: str) -> bool:
    """Whether the function, method or constructor at ``path`` names ``parameter``."""
    signature = installed_api().signature(path)
    return signature is not None and parameter in signature.parameters


@cache
def _api(root: Path) -> Api:
    return Api(SourceTree(root))
