"""Reads, follows and draws the `metrics.jsonl` of jobs."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from threading import Event, Thread
from typing import Any

from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.testing.parity.recording import ABOUT, METRICS

KEYS = (
    "train/loss",
    "val/loss",
    "critic/score/mean",
    "val-core/*/mean@*",
    "*/grad_norm",
    "actor/pg_loss",
    "actor/kl_loss",
    "actor/entropy",
    "*/lr",
    "critic/vf_loss",
    "response_length/clip_ratio",
)
_MOST_POINTS_WITH_MARKERS = 50


def read_curve(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The metrics of each step, with its number as `step`. `folder` is a job's `trainer.default_local_dir`."""
    if not (file := Path(folder).expanduser() / METRICS).is_file():
        raise ConfigError(f"{folder} has no {METRICS}. Give the trainer.default_local_dir of a job that took a step.")
    steps: dict[int, dict[str, Any]] = {}
    lines = [line for line in file.read_bytes().splitlines() if line.strip()]
    for number, text in enumerate(lines, start=1):
        try:
            # The lines of `record_run` have no step.
            line = {"step": number, **json.loads(text)}
        except (ValueError, TypeError) as error:
            if number == len(lines):
                break  # The job is writing it, or was killed as it did.
            raise ConfigError(f"Line {number} of {file} is no JSON object: {error}") from None
        steps.setdefault(line["step"], {}).update(line)
    return [steps[step] for step in sorted(steps)]


@contextmanager
def following(folder: str | os.PathLike[str], show: Callable[[dict[str, Any]], object]) -> Iterator[None]:
    """While the block runs a job, call `show` in this process with the metrics of each training step that it takes."""
    done = Event()

    def steps() -> list[dict[str, Any]]:
        with suppress(ConfigError, FileNotFoundError):
            return [line for line in read_curve(folder) if "training/global_step" in line]
        return []

    def follow(seen: set[tuple[int, object]]) -> None:
        is_last = False
        while not is_last:
            is_last = done.wait(0.5)
            for line in steps():
                if _identity(line) not in seen:
                    seen.add(_identity(line))
                    show(line)

    (thread := Thread(target=follow, args=[set(map(_identity, steps()))])).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _identity(line: dict[str, Any]) -> tuple[int, object]:
    """Its time tells a step from that of an earlier job with the same number."""
    return line["step"], line.get("timing_s/step")


def plot_runs(
    folders: Iterable[str | os.PathLike[str]], file: str | os.PathLike[str], keys: Iterable[str] = KEYS
) -> None:
    """Write a picture with a panel for each of `keys`, which may have `*`, and in it a curve for each folder.

    A folder is a job's `trainer.default_local_dir`, or that of a `record_run`.
    """
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ModuleNotFoundError as error:
        raise UnavailableError("plot_runs needs matplotlib. Install verl-compat's `testing` extra.") from error

    given = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = [Path(folder).expanduser().absolute() for folder in given]
    runs = [read_curve(path) for path in paths]
    logged = sorted({key for steps in runs for step in steps for key in step})
    patterns = [keys] if isinstance(keys, str) else keys
    if not (shown := {key: None for each in patterns for key in logged if key == each or fnmatchcase(key, each)}):
        raise ConfigError("None of these runs has any of the keys to plot.")
    rows, columns = math.ceil(len(shown) / 3), min(len(shown), 3)
    figure = Figure(figsize=(max(4 * columns, 7), 3 * rows + 1), layout="constrained")
    for place, key in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, place, title=key, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for number, (steps, path) in enumerate(zip(runs, paths, strict=True)):
            points = {step["step"]: math.nan if step[key] is None else step[key] for step in steps if key in step}
            marker = "o+xs"[number % 4] if len(points) <= _MOST_POINTS_WITH_MARKERS else None
            axes.plot(list(points), list(points.values()), marker=marker, fillstyle="none", label=_label(path, paths))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(file)


def _label(folder: Path, folders: list[Path]) -> str:
    name = str(folder.relative_to(os.path.commonpath([each.parent for each in folders])))
    if (folder / ABOUT).is_file():
        about = json.loads((folder / ABOUT).read_text("utf-8"))
        name = f"verl {about['verl']}" + (f" like {about['like']}" if about["like"] else "") + f" ({name})"
    # matplotlib reads text between dollars as a formula, and leaves out a label that begins with "_".
    return " " + name.replace("$", r"\$")
