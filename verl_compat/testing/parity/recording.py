"""Trains a job on fixed samples, and keeps all that it logs and writes in one folder."""

from __future__ import annotations

import copy
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError
from verl_compat.installed.choices import needs_critic
from verl_compat.installed.detection import detect
from verl_compat.testing.job import tiny_job

if TYPE_CHECKING:
    from omegaconf import DictConfig


#: In a record's folder: one line of JSON for each step, what was run, and the job's own files.
METRICS, ABOUT, FILES = "metrics.jsonl", "run.json", "files"
_LOOP = "verl_compat_fixed_responses"
_ACTOR = "actor_rollout_ref.actor"
#: Two ranks, each with two mini-batches of two micro-batches.
OVERRIDES = [
    "trainer.n_gpus_per_node=2",
    "trainer.total_training_steps=4",
    "data.shuffle=true",
    "data.max_response_length=24",
    "critic.enable=true",
    f"{_ACTOR}.use_kl_loss=true",
    f"{_ACTOR}.kl_loss_coef=0.1",
    f"{_ACTOR}.entropy_coeff=0.01",
    # Wide, since a token that rounding moves over the bound makes the gradient jump.
    f"{_ACTOR}.clip_ratio_low=0.9",
    f"{_ACTOR}.clip_ratio_high=9",
    f"{_ACTOR}.clip_ratio_c=10",
    *(
        f"{role}.{setting}"
        for role in (_ACTOR, "critic")
        for setting in (
            "ppo_mini_batch_size=2",
            "ppo_micro_batch_size_per_gpu=2",
            "optim.lr=0.003",
            "optim.lr_warmup_steps=2",
        )
    ),
]


def record_run(
    config: DictConfig, folder: str | os.PathLike[str], trainer: type | None = None, **options: Any
) -> list[dict[str, Any]]:
    """Train on fixed responses in place of sampled ones, and return each step's metrics.

    `folder` gets those, the final checkpoint and the dumped responses, for `compare_runs`. `trainer` is a `Trainer`
    subclass, and `options` go to `run`.
    """
    from unittest import mock

    from omegaconf import OmegaConf

    from verl_compat.agent_loop.registry import LOOPS
    from verl_compat.catalog.maths import KEY
    from verl_compat.testing.parity.responses import FixedResponses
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
        def on_step_end(self, step: int, metrics: dict[str, Any]) -> object:
            with (root / METRICS).open("a", encoding="utf-8") as file:
                print(json.dumps(metrics, default=str), file=file)
            return super().on_step_end(step, metrics)

    with mock.patch.dict(LOOPS, {_LOOP: FixedResponses}):
        run(config, Recording, **options)
    return read_metrics(root)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    if not (folder / METRICS).is_file():
        raise ConfigError(f"{folder} has no {METRICS}. Give the folder of a record_run that has ended.")
    return [json.loads(line) for line in (folder / METRICS).read_text("utf-8").splitlines()]


def _settings(config: DictConfig, root: Path) -> dict[str, object]:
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


def untamed_job(folder: str | os.PathLike[str], *overrides: str, **options: Any) -> DictConfig:
    """`tiny_job` on two GPUs, with several micro- and mini-batches, shuffling, warm-up, KL, entropy and a critic."""
    config = tiny_job(folder, *OVERRIDES, *overrides, **options)
    if needs_critic(config) and config.critic.strategy != "megatron":
        critic = Path(folder).expanduser().resolve() / "critic_model"
        _write_critic(config.critic.model.path, critic)
        config.critic.model.path = str(critic)
    return config


def _write_critic(model: str, folder: Path) -> None:
    """With its value head, which verl would otherwise draw at random."""
    import torch
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    if (folder / "config.json").exists():
        return
    critic = AutoModelForTokenClassification.from_pretrained(model, num_labels=1)
    critic.config.classifier_dropout = 0.0
    generator = torch.Generator().manual_seed(0)
    for weight in critic.score.parameters():
        weight.data.normal_(std=0.02, generator=generator)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    critic.save_pretrained(folder)
