"""The tiny job, with the settings at which releases differ."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.native.choices import needs_critic
from verl_compat.testing.job import tiny_job

if TYPE_CHECKING:
    from omegaconf import DictConfig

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
