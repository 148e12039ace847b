"""A job's `metrics.jsonl`: one line for each step, which a resume continues."""

from __future__ import annotations

import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from verl_compat.checkpoints import anywhere, resuming
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.installed.protocols import Original

FILE = "metrics.jsonl"
#: For a job that resumes nothing. Even step 0, the first validation, is then another job's.
_NO_STEP = -1

logger = logging.getLogger(__name__)


class Curve:
    """Goes on from the lines up to `resumed_step` in `earlier`. Nothing is touched before the first `add`."""

    def __init__(self, file: Path | None, earlier: Path | None = None, resumed_step: int = _NO_STEP) -> None:
        self._path, self._earlier, self._resumed_step = file, earlier, resumed_step
        self._file: BinaryIO | None = None
        self._step = max(resumed_step, 0)
        self._line: dict[str, Any] = {}
        self._line_bytes = 0

    def add(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        """By default to the step that the job has reached. What is no single number is left out."""
        numbers = {key: value for key, value in plain(metrics).items() if isinstance(value, int | float)}
        if self._path is None or not numbers:
            return
        # JSON has no NaN.
        line = {key: value if math.isfinite(value) else None for key, value in numbers.items()}
        self._step = self._step if step is None else int(step)
        try:
            self._write(self._file or self._open(self._path), line, self._step)
        except OSError as error:
            logger.warning("The job goes on without %s, which cannot be written: %s", self._path, error)
            self.close()

    def close(self) -> None:
        self._path = None
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def _open(self, path: Path) -> BinaryIO:
        lines = _make_way(path, self._earlier, self._resumed_step)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The job keeps this file, even if another job in the same folder gives it a new name.
        self._file = (draft := path.with_name(f".{path.name}.{os.getpid()}")).open("wb")
        self._file.writelines(lines)
        self._file.flush()
        draft.replace(path)
        if lines:
            self._line, self._line_bytes = json.loads(lines[-1]), len(lines[-1])
        return self._file

    def _write(self, file: BinaryIO, numbers: Mapping[str, object], step: int) -> None:
        if step == self._line.get("step"):
            file.seek(-self._line_bytes, os.SEEK_END)
        else:
            self._line = {"step": step}
        self._line |= {**numbers, "step": step}
        self._line_bytes = file.write(json.dumps(self._line).encode() + b"\n")
        file.truncate()
        file.flush()


@contextmanager
def kept(config: DictConfig, *, from_logger: bool = False) -> Iterator[Curve]:
    """In the trainer's process, before it saves. With `from_logger`, the curve gets all that verl's loggers get."""
    checkpoint = resuming.checkpoint(config)
    number = _NO_STEP if checkpoint is None else int(checkpoint.name.rpartition("_")[2])
    # verl's fully async trainer numbers its checkpoints and its logs by the syncs.
    step = number if from_logger else resuming.noted_step(config) or number
    # A validation alone may be looking at the folder of a job that is still training.
    file = None if config.trainer.get("val_only") else Path(config.trainer.default_local_dir, FILE)
    curve = Curve(file, checkpoint and checkpoint.with_name(FILE), step)
    with ExitStack() as stack:
        stack.callback(curve.close)
        stack.enter_context(_continue_log.apply(number))
        stack.enter_context(_log_arrays_as_lists.apply())
        if from_logger:
            stack.enter_context(_add_to_curve.apply(curve))
        yield curve


def plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Releases differ in which values are NumPy or torch scalars."""
    return {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in metrics.items()}


def _make_way(file: Path, earlier: Path | None, last_step: int) -> list[bytes]:
    """Returns the lines to go on from. If `file` has any others, it is kept under a name with a number."""
    # Ray may have put the last trainer on another node.
    text = anywhere.read(earlier) if earlier and last_step != _NO_STEP else None
    lines = [line + b"\n" for line in (text or b"").splitlines() if _step_of(line) <= last_step]
    if file.is_file() and not b"".join(lines).startswith(file.read_bytes()):
        names = (file.with_suffix(f".{number}{file.suffix}") for number in count(1))
        file.rename(next(name for name in names if not name.exists()))
    return lines


def _step_of(line: bytes) -> float:
    """A job that is killed may leave half a line."""
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf


@patch("verl.utils.tracking:Tracking.log")
def _add_to_curve(
    curve: Curve, log: Original, data: Mapping[str, object], step: int, *args: object, **options: object
) -> None:
    """A program's own trainer gives its metrics only to verl's loggers."""
    log(data, step, *args, **options)
    curve.add(data, step)


@patch("verl.utils.tracking:FileLogger.__init__")
def _continue_log(last_step: int, init: Any, project_name: str, experiment_name: str) -> None:
    """The file logger empties its file on a resume. Up to 0.7.0 a killed job also loses the lines in its buffer."""
    root = Path(os.environ.get("VERL_FILE_LOGGER_ROOT", ".")).expanduser()
    file = Path(os.environ.get("VERL_FILE_LOGGER_PATH") or root / project_name / f"{experiment_name}.jsonl").absolute()
    # It may be a pipe, or a link such as /dev/stdout.
    is_ordinary = not file.is_symlink() and (file.is_file() or not file.exists())
    lines = _make_way(file, file, last_step) if is_ordinary else []
    init(project_name, experiment_name)
    stream = init.__self__.fp
    if is_text := hasattr(stream, "reconfigure"):
        stream.reconfigure(line_buffering=True)
    stream.writelines(map(bytes.decode, lines) if is_text else lines)


@patch("verl.utils.tracking:FileLogger.log")
def _log_arrays_as_lists(log: Original, data: Mapping[str, object], step: int) -> None:
    """The file logger fails on tensors, and up to 0.7.0 on NumPy's arrays and numbers."""
    log(json.loads(json.dumps(data, default=lambda value: getattr(value, "tolist", value.__str__)())), step)
