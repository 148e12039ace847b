"""Draws the curves of several records side by side."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path

from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.testing.parity.comparison import name_of
from verl_compat.testing.parity.recording import read_metrics

KEYS = (
    "actor/grad_norm",
    "actor/pg_loss",
    "actor/kl_loss",
    "actor/entropy",
    "actor/lr",
    "critic/grad_norm",
    "critic/vf_loss",
    "critic/score/mean",
    "response_length/clip_ratio",
)


def plot_runs(
    folders: Iterable[str | os.PathLike[str]], file: str | os.PathLike[str], keys: Iterable[str] = KEYS
) -> None:
    """Write a picture with a panel for each of `keys`, and in it a curve for each folder of `record_run`."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise UnavailableError("plot_runs needs matplotlib. Install verl-compat's `testing` extra.") from error

    runs = [(read_metrics(folder), name_of(folder)) for folder in (Path(each).expanduser() for each in folders)]
    if not (shown := [key for key in keys if any(key in step for steps, _ in runs for step in steps)]):
        raise ConfigError("None of these runs has any of the keys to plot.")
    rows = math.ceil(len(shown) / 3)
    figure = Figure(figsize=(12, 3 * rows + 1), layout="constrained")
    for place, key in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, 3, place, title=key, xlabel="step")
        for number, (steps, name) in enumerate(runs):
            values = [step.get(key, math.nan) for step in steps]
            axes.plot(range(1, len(steps) + 1), values, marker="o+xs"[number % 4], fillstyle="none", label=name)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(file)
