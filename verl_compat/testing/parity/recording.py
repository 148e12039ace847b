"""Trains a job on fixed samples, and keeps all that it logs and writes in one folder."""

from __future__ import annotations

import copy
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.detection import detect
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from omegaconf import DictConfig

#: In a record's folder: one line of JSON for each step, what was run, and the job's own files.
METRICS, ABOUT, FILES = "metrics.jsonl", "run.json", "files"
_LOOP = "verl_compat_fixed_replies"


def record_run(
    config: DictConfig, folder: str | os.PathLike[str], trainer: type | None = None, **options: Any
) -> list[dict[str, Any]]:
    """Train on fixed replies in place of sampled ones, and return each step's metrics.

    `folder` gets those, the final checkpoint and the dumped replies, for `compare_runs`. `trainer` is a `Trainer`
    subclass, and `options` go to `run`.
    """
    from unittest import mock

    from omegaconf import OmegaConf

    from verl_compat.agent_loop.registry import LOOPS
    from verl_compat.catalog.maths import KEY
    from verl_compat.testing.parity.replies import FixedReplies
    from verl_compat.trainer import Trainer, run

    root = Path(folder).expanduser().resolve()
    if root.exists() and any(root.iterdir()):
        raise ConfigError(f"{root} is not empty. Give each record a new folder.")
    if not config.trainer.total_training_steps:
        raise ConfigError("Set trainer.total_training_steps for a run that is recorded. A few steps are enough.")
    config = copy.deepcopy(config)
    for key, value in _settings(config, root).items():
        OmegaConf.update(config, key, value, force_add=True)
    root.mkdir(parents=True, exist_ok=True)
    about = {"verl": str(detect().version), "like": OmegaConf.select(config, KEY)}
    (root / ABOUT).write_text(json.dumps({**about, "model": config.actor_rollout_ref.model.path}), "utf-8")
    base: Any = trainer or Trainer

    class Recording(base):
        def on_step_end(self, step: int, metrics: dict[str, Any]) -> Any:
            with (root / METRICS).open("a", encoding="utf-8") as file:
                print(json.dumps(metrics, default=str), file=file)
            return super().on_step_end(step, metrics)

    with mock.patch.dict(LOOPS, {_LOOP: FixedReplies}):
        run(config, Recording, **options)
    return read_metrics(root)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    if not (folder / METRICS).is_file():
        raise ConfigError(f"{folder} has no {METRICS}. Give the folder of a record_run that has ended.")
    return [json.loads(line) for line in (folder / METRICS).read_text("utf-8").splitlines()]


def _settings(config: DictConfig, root: Path) -> dict[str, Any]:
    contents = config.actor_rollout_ref.actor.checkpoint.save_contents
    return {
        "actor_rollout_ref.rollout.agent.default_agent_loop": _LOOP,
        "actor_rollout_ref.rollout.agent.num_workers": 1,
        "actor_rollout_ref.rollout.calculate_log_probs": False,
        "actor_rollout_ref.actor.checkpoint.save_contents": list(dict.fromkeys([*contents, "hf_model"])),
        "trainer.default_local_dir": str(root / FILES / "checkpoints"),
        "trainer.rollout_data_dir": str(root / FILES / "replies"),
        "trainer.resume_mode": "disable",
        "trainer.save_freq": config.trainer.total_training_steps,
    }
