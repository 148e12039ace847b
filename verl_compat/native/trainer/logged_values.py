"""Metrics are plain Python values, for hooks and for verl's loggers."""

from collections.abc import Mapping
from typing import Any

from verl_compat.native.patching import patch


def plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Releases differ in which values are NumPy or torch scalars."""
    return {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in metrics.items()}


@patch("verl.utils.tracking:Tracking.log")
def log_plain_values(log: Any, data: Mapping[str, Any], *args: Any, **options: Any) -> None:
    """The file logger fails on the NumPy integers of a validation, and the console leaves tensors out."""
    log(plain(data), *args, **options)
