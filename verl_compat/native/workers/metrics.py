"""One set of metric names, with one meaning, from the many shapes in which workers report them."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean
from typing import Any

LOSSES = ("actor/pg_loss", "actor/kl_loss", "critic/vf_loss")
# Reported by some releases only, so that a program which read them would break on the others.
NOT_PORTABLE = (
    "actor/loss",
    "critic/loss",
    "actor/entropy",
    "actor/entropy_loss",
    "perf/max_memory_allocated_gb",
    "perf/max_memory_reserved_gb",
    "perf/cpu_memory_used_gb",
)
NOT_PORTABLE_PREFIXES = ("actor/perf/", "critic/perf/", "rollout_corr/")


def samples(output: Any) -> dict[str, list[float]]:
    return flattened(output.meta_info["metrics"])


def flattened(reported: dict[str, Any]) -> dict[str, list[float]]:
    """Every value of every metric, whether it came by rank, by optimizer step or by micro-batch."""
    return {name: list(_flat(value)) for name, value in reported.items()}


def add_up_losses(reported: dict[str, list[float]], divisor: int) -> None:
    """Turn shares of a loss into its mean over the optimizer steps."""
    for name in reported.keys() & LOSSES:
        reported[name] = [sum(reported[name]) / divisor]


def summary(reported: dict[str, list[float]]) -> dict[str, float]:
    """Reduce by verl's rule. A metric that verl does not know, from a custom loss say, is kept."""
    # The legacy actor of 0.7 reports a KL loss of zero when there is none.
    hidden = NOT_PORTABLE if "actor/kl_coef" in reported else (*NOT_PORTABLE, "actor/kl_loss")
    return {
        name: max(values) if "max" in name else min(values) if "min" in name else fmean(values)
        for name, values in reported.items()
        if name not in hidden and not name.startswith(NOT_PORTABLE_PREFIXES)
    }


def _flat(value: Any) -> Iterator[float]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flat(item)
    else:
        yield float(value.aggregate() if hasattr(value, "aggregate") else value)
