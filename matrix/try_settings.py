"""Trains on fixed samples once for each trial in maths_settings.py, and compares two releases' records."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from maths_settings import BASE, TRIALS
from verl_compat import ConfigError, Trainer
from verl_compat.testing import cpu_cluster, record_run, untamed_job
from verl_compat.testing.parity.comparison import differing_metrics

_COMPARED = re.compile(r"(actor|critic)/(grad_norm|lr|pg_loss|vf_loss|kl_loss|reward_kl_penalty_coeff|advantages/max)")
_TOLERANCE = 0.02


class Seeded(Trainer):
    def on_step_begin(self, step: int) -> None:
        import torch

        # use_pf_ppo draws its samples from torch's generator, which verl does not seed.
        torch.manual_seed(step)


def record(file: Path, only: str) -> None:
    """Goes on with the trials that `file` lacks, and repeats those that match `only`."""
    results = _read(file)
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    with tempfile.TemporaryDirectory() as folder, cpu_cluster(gpus=2):
        for number, trial in enumerate(TRIALS):
            if re.search(only, trial) if only else trial not in results:
                results[trial] = _train(Path(folder), number, trial)
                print(f"{number + 1} of {len(TRIALS)}: {trial}", flush=True)
                file.write_text(json.dumps(results, indent=1), "utf-8")


def _train(folder: Path, number: int, trial: str) -> dict[str, Any]:
    try:
        steps = record_run(untamed_job(folder, *BASE, *trial.split()), folder / str(number), Seeded)
    except ConfigError as error:
        return {"refused": str(error)}
    except Exception as error:
        return {"failed": str(error)[-1000:]}
    return {"steps": [{key: value for key, value in step.items() if _COMPARED.fullmatch(key)} for step in steps]}


def compare(files: list[Path]) -> bool:
    """Prints what is not the same. True if each trial has the same numbers, or is refused."""
    records, counts = [_read(file) for file in files], dict.fromkeys(("same", "refused", "differ", "failed"), 0)
    for trial in TRIALS:
        outcome, details = _outcome([each.get(trial, {"failed": "not run"}) for each in records])
        counts[outcome] += 1
        if outcome != "same":
            print(f"{outcome}: {trial}\n    {details}")
    print(f"{len(TRIALS)} trials: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return not counts["differ"] and not counts["failed"]


def _outcome(results: list[dict[str, Any]]) -> tuple[str, object]:
    for outcome in ("failed", "refused"):
        if reasons := [result[outcome] for result in results if outcome in result]:
            return outcome, reasons
    first, second = (result["steps"] for result in results)
    # A loss near zero is mostly rounding once the weights have moved, and its gradient is compared.
    differences = [
        tuple(found)
        for found in differing_metrics(first, second, _TOLERANCE)
        if not found.key.endswith("loss") or abs(found.first - found.second) > 2e-3
    ]
    return ("differ", differences) if differences else ("same", None)


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="one file to record into, or two to compare")
    parser.add_argument("--only", default="", help="record only the trials that match this pattern")
    options = parser.parse_args()
    if len(options.files) == 1:
        record(options.files[0], options.only)
    else:
        sys.exit(not compare(options.files))
