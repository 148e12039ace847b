"""What `verl-compat run` changes in Trinity's modules as they are imported. Trinity's own code does the rest."""

import os
import sys
import warnings
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.config import build, translate
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original
from verl_compat.installed.source import ALLOW_LOSS
from verl_compat.maths import changes

#: Trinity 0.6.0 has another backend for the releases before this one.
WRITTEN_FOR = "0.8.0"


def in_config(module: ModuleType) -> ExitStack:
    return translate_config.on(module) if hasattr(module, "build_verl_config") else ExitStack()


def in_engine_patches(module: ModuleType) -> ExitStack:
    return add_pad_size.on(module) if hasattr(module, "prepare_model_inputs") else ExitStack()


@patch("trinity.trainer.verl.config:build_verl_config")
def translate_config(build_config: Original, *args: object, **options: object) -> DictConfig:
    """Trinity builds settings that the workers of 0.9 refuse, and puts `grad_clip` where no engine reads it."""
    return for_installed_verl(build_config(*args, **options))


def for_installed_verl(config: DictConfig) -> DictConfig:
    """The result of Trinity's `build_verl_config`, translated, and in the same flat shape."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VerlCompatWarning)
        result = translate(config, source=WRITTEN_FOR, strict=False)
    if (notes := [change.message for change in result.changes if change.lost]) and not os.environ.get(ALLOW_LOSS):
        raise ConfigError("\n".join([*notes, "Change that in Trinity's config, or pass --allow-loss."]))
    if config.critic.enable:
        # Trinity has its own policy loss. Only the critic's is verl's.
        whole = build().config
        whole.critic = result.config.critic
        changes.follow(whole, WRITTEN_FOR, "critic")
    tree: Any = OmegaConf.to_container(result.config)
    flat = OmegaConf.create({**tree.pop("actor_rollout_ref"), **tree}, flags={"allow_objects": True})
    for role in ("actor", "ref", "critic"):
        if OmegaConf.select(flat, f"{role}.profiler.tool_config") is None:
            # Trinity leaves it out, and from 0.9.0 the workers look into it.
            OmegaConf.update(flat, f"{role}.profiler.tool_config", {})
    if (clip := flat.actor.optim.clip_grad) != config.actor.optim.clip_grad:
        notes.append(f"Gradients are clipped at trainer.grad_clip={clip}. Trinity alone would not pass that on.")
    for note in notes:
        print(f"verl-compat: {note}", file=sys.stderr)
    return flat


@patch("trinity.trainer.verl.monkey_patch:prepare_model_inputs")
def add_pad_size(prepare: Original, *args: object, **options: object) -> tuple[object, dict[str, object]]:
    """Trinity's version of this engine method gives `pad_size` only with sequence parallelism. 0.9 always reads it."""
    inputs, for_outputs = prepare(*args, **options)
    return inputs, {"pad_size": 0, **for_outputs}
