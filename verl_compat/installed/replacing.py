"""Replaces one of verl's functions in a process of the job. Never for the user's own process."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def everywhere(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """In the module that defines it, and in each that has imported it by name."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get(function.__name__) is function:
            names[function.__name__] = replacement
