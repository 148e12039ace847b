"""Compares two records: every metric of every step, the final weights, and the files."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from verl_compat.testing.parity.recording import ABOUT, FILES, METRICS, read_metrics

if TYPE_CHECKING:
    from torch import Tensor


#: These measure the machine.
NOT_COMPARED = ("timing_s/", "timing_per_token_ms/", "perf/", "actor/perf/", "critic/perf/")
# verl's workers compute in bfloat16. By the end of its key, so much of a value near zero is rounding.
_NOISE = {"/lr": 0, "/ppo_kl": 2e-3, "/vpred_mean": 2e-3, "/values/mean": 2e-3, "_clipfrac": 0.01, "": 2e-4}
_TEXT = (".json", ".jsonl", ".txt", ".jinja")
# Of a dumped response. Releases add other fields, and random ids.
_DUMPED = ("input", "output", "gts", "score", "step")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class Difference(NamedTuple):
    step: int
    key: str
    first: Any
    second: Any


@dataclass(frozen=True)
class Comparison:
    """`print` it for a report. It is true if the runs have the same metrics and weights."""

    names: tuple[str, str]
    #: By step, and then by key.
    differences: list[Difference]
    #: The distance between the two actors' final weights, over the distance that training moved them.
    weight_distance: float | None
    weights_differ: bool
    keys_in_one: list[str]
    files_in_one: list[str]
    files_that_differ: list[str]
    #: Those that a run or the first model lacks, or has in another shape. With any, there is no distance.
    unmatched_weights: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.differences and not self.weights_differ

    def __str__(self) -> str:
        lines = [f"{self.names[0]} and {self.names[1]}: {'the same numbers' if self else 'other numbers'}"]
        earliest = {difference.key: difference for difference in reversed(self.differences)}
        for place, (step, key, first, second) in enumerate(sorted(earliest.values(), key=lambda each: each[:2])):
            lines.append(f"{'Also' if place else 'First'} at step {step}, {key}: {_shown(first)} and {_shown(second)}")
        if names := self.unmatched_weights:
            lines.append(
                f"The weights were not compared: the runs and their start differ in the names or shapes of "
                f"{len(names)}, such as {names[0]}."
            )
        elif self.weight_distance is None:
            lines.append("The weights were not compared: a run saved no Hugging Face model, or its start is gone.")
        else:
            lines.append(f"The final weights differ by {self.weight_distance:.1%} of what training changed.")
        for title, names in (
            ("Metrics in only one run", self.keys_in_one),
            ("Files in only one run", self.files_in_one),
            ("Files with other content", self.files_that_differ),
        ):
            lines += [f"{title}: {', '.join(names)}"] if names else []
        return "\n".join(lines)


def compare_runs(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    *,
    tolerance: float = 0.02,
    weight_tolerance: float = 0.1,
) -> Comparison:
    """Compare two folders of `record_run`, which may come from other releases. Both tolerances are relative."""
    folders = [Path(folder).expanduser() for folder in (first, second)]
    steps = [read_metrics(folder) for folder in folders]
    keys = [{key for step in run for key in step if not key.startswith(NOT_COMPARED)} for run in steps]
    files = [{file.relative_to(f / FILES) for file in (f / FILES).rglob("*") if file.is_file()} for f in folders]
    # The job's own log has timings.
    files = [{name for name in names if name.name != METRICS} for names in files]
    texts = sorted(name for name in files[0] & files[1] if name.suffix in _TEXT)
    distance, unmatched = _weight_distance(folders)
    return Comparison(
        names=(_name_of(folders[0]), _name_of(folders[1])),
        differences=list(differing_metrics(steps[0], steps[1], tolerance)),
        weight_distance=distance,
        # NaN is not within any tolerance.
        weights_differ=bool(unmatched) or (distance is not None and not distance <= weight_tolerance),
        unmatched_weights=unmatched,
        keys_in_one=sorted(keys[0] ^ keys[1]),
        files_in_one=sorted(map(str, files[0] ^ files[1])),
        files_that_differ=[
            str(n) for n in texts if _content(folders[0] / FILES / n) != _content(folders[1] / FILES / n)
        ],
    )


def differing_metrics(
    first: list[dict[str, object]], second: list[dict[str, object]], tolerance: float
) -> Iterator[Difference]:
    for step, (ours, theirs) in enumerate(zip(first, second, strict=False), start=1):
        for key in sorted(ours.keys() & theirs.keys()):
            if not key.startswith(NOT_COMPARED) and not _is_close(key, ours[key], theirs[key], tolerance):
                yield Difference(step, key, ours[key], theirs[key])
    if len(first) != len(second):
        yield Difference(min(len(first), len(second)) + 1, "number of steps", len(first), len(second))


def _name_of(folder: Path) -> str:
    about = _about(folder)
    return f"verl {about['verl']}" + (f" like {about['like']}" if about["like"] else "") + f" ({folder.name})"


def _about(folder: Path) -> dict[str, str]:
    return json.loads((folder / ABOUT).read_text("utf-8"))


def _is_close(key: str, first: object, second: object, tolerance: float) -> bool:
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return bool(first == second)
    noise = next(amount for end, amount in _NOISE.items() if key.endswith(end))
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=noise) or (math.isnan(first) and math.isnan(second))


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _content(file: Path) -> object:
    text = file.read_text("utf-8")
    if file.suffix != ".jsonl":
        return json.loads(text) if file.suffix == ".json" else text
    rows = [json.loads(line) for line in text.split("\n") if line]
    # Responses are dumped in the order of the ranks.
    return sorted(json.dumps([row.get(key) for key in _DUMPED] if "output" in row else row) for row in rows)


def _weight_distance(folders: list[Path]) -> tuple[float | None, list[str]]:
    """No distance unless every weight was compared. Also returns those that the three models do not have alike."""
    starts = [Path(_about(folder)["model"]) for folder in folders]
    ends = [sorted(folder.glob(f"{FILES}/checkpoints/*/actor/**/huggingface/*.safetensors")) for folder in folders]
    start_files = next(filter(None, (sorted(start.glob("*.safetensors")) for start in starts)), None)
    if not (start_files and all(ends)):
        return None, []
    start, first, second = models = [_weights_in(files) for files in (start_files, *ends)]
    shapes = [{(name, weight.shape) for name, weight in model.items()} for model in models]
    if unmatched := sorted({name for name, _ in set.union(*shapes) - set.intersection(*shapes)}):
        return None, unmatched
    # A tied head counts once.
    names = [name for name in start if name != _HEAD or not all(_is_tied(model) for model in models)]

    def distance(one: dict[str, Tensor], other: dict[str, Tensor]) -> float:
        return math.sqrt(sum(float((one[name].double() - other[name].double()).square().sum()) for name in names))

    between, moved = distance(first, second), max(distance(first, start), distance(second, start))
    return (between / moved if moved else between) if names else None, []


def _weights_in(files: list[Path]) -> dict[str, Tensor]:
    """With a tied head, which only some releases store."""
    from safetensors.torch import load_file

    weights = {name: weight for file in files for name, weight in load_file(file).items()}
    return {_HEAD: weights[_EMBEDDING], **weights} if _EMBEDDING in weights else weights


def _is_tied(weights: dict[str, Tensor]) -> bool:
    return _EMBEDDING in weights and weights[_HEAD].equal(weights[_EMBEDDING])
