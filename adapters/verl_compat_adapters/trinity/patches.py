"""What `verl-compat run` changes in Trinity's modules as they are imported. Trinity's own code does the rest."""

import os
import sys
import warnings
from types import ModuleType
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.config import build, translate
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed.source import ALLOW_LOSS
from verl_compat.maths import changes

#: Trinity 0.6.0 has another backend for the releases before this one.
WRITTEN_FOR = "0.8.0"


def in_config(module: ModuleType) -> dict[str, Any]:
    if not hasattr(module, "build_verl_config"):
        return {}
    trinitys = module.build_verl_config
    return {"build_verl_config": lambda global_config: for_installed_verl(trinitys(global_config))}


def for_installed_verl(config: DictConfig) -> DictConfig:
    """The result of Trinity's `build_verl_config`, translated, and in the same flat shape."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VerlCompatWarning)
        result = translate(config, source=WRITTEN_FOR, strict=False)
    if (losses := [change.message for change in result.changes if change.lost]) and not os.environ.get(ALLOW_LOSS):
        raise ConfigError("\n".join([*losses, "Change that in Trinity's config, or pass --allow-loss."]))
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
        losses.append(f"Gradients are clipped at trainer.grad_clip={clip}. Trinity alone would not pass that on.")
    for note in losses:
        print(f"verl-compat: {note}", file=sys.stderr)
    return flat


def in_engine_patches(module: ModuleType) -> dict[str, Any]:
    """Trinity replaces this method of the engine, and verl's `prepare_model_outputs` reads what it returns."""
    if not hasattr(module, "prepare_model_inputs"):
        return {}
    trinitys = module.prepare_model_inputs

    def prepare_model_inputs(engine: Any, micro_batch: Any) -> tuple[Any, dict[str, Any]]:
        inputs, for_outputs = trinitys(engine, micro_batch)
        # From 0.9.0 it is read without sequence parallelism too. Trinity pads only with that.
        return inputs, {"pad_size": 0, **for_outputs}

    return {"prepare_model_inputs": prepare_model_inputs}
