"""Finds an adapter's settings, and gives the merged weights or PEFT's folder."""

from __future__ import annotations

import math
import re
from functools import partial
from pathlib import Path

import torch

from verl_compat.checkpoints import adapters
from verl_compat.checkpoints.saved_models import Settings
from verl_compat.errors import ConfigError
from verl_compat.exporting.weights import Weight, Weights, read_json, write_file, write_json

#: Where a role's folder may have PEFT's config: from us, from verl up to 0.7.1, and from Megatron-Bridge.
_CONFIGS = (adapters.CONFIG_FILE, "lora_adapter/adapter_config.json", "**/huggingface/adapter/adapter_config.json")
#: verl 0.8.0 and later note only the rank and alpha.
_NOTE = "lora_train_meta.json"


def recorded(role: Path) -> Settings:
    """What the checkpoint says. verl's merger leaves a config with an alpha of 0, which says nothing."""
    found = (read_json(file) for pattern in (*_CONFIGS, _NOTE) for file in role.glob(pattern))
    return next((config for config in found if config.get("lora_alpha")), {})


def settings(role: Path, weights: Weights, alpha: float | None) -> Settings:
    """PEFT's config for the adapter. `alpha` is the user's answer."""
    config = recorded(role)
    if alpha is not None and not (isinstance(alpha, int | float) and 0 < alpha < math.inf):
        raise ConfigError(f"lora_alpha must be a number above 0; got {alpha!r}.")
    if config and alpha not in (None, config["lora_alpha"]):
        raise ConfigError(f"{role} was trained with lora_alpha {config['lora_alpha']}, not {alpha:g}. Leave it out.")
    if "target_modules" in config:
        # verl up to 0.7.1 saves a regular expression as a list of its letters.
        is_spelt_out = all(len(name) == 1 for name in config["target_modules"] or [""])
        return config | ({"target_modules": "".join(config["target_modules"])} if is_spelt_out else {})
    if not (alpha := config.get("lora_alpha", alpha)):
        raise ConfigError(
            f"{role} has a LoRA adapter, and does not say with which alpha it was trained. Pass that job's "
            "actor_rollout_ref.model.lora_alpha, which its log shows, as lora_alpha= or --lora-alpha."
        )
    merges = _merges(weights, config)
    updates = [update for merge in merges.values() for update in merge.updates]
    rank = config.get("r") or min(update.rank for update in updates)
    # transformers 5 packs several weights of an expert into one. PEFT multiplies rank and alpha by their number.
    packed = {_ending(update.target): update.rank for update in updates if update.is_parameter}
    modules = {update.target for update in updates if not update.is_parameter}
    is_plain = all((update.is_parameter or update.rank == rank) and not update.magnitude for update in updates)
    if not is_plain or any(".modules_to_save." in name for name in weights):
        raise ConfigError(
            f"The adapter in {role} has more settings than a rank and an alpha, and the checkpoint lacks them. Copy "
            f"adapter_config.json from that job's lora_adapter_path to {role / adapters.CONFIG_FILE}."
        )
    short = {module.rpartition(".")[2] for module in modules}
    named_so = {module for name in merges if (module := name.rpartition(".")[0]).rpartition(".")[2] in short}
    alpha = int(alpha) if alpha == int(alpha) else alpha
    return {
        "peft_type": "LORA",
        "task_type": config.get("task_type", "CAUSAL_LM"),
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(short if named_so == modules else modules),
        "target_parameters": sorted(packed) or None,
        "rank_pattern": {name: own for name, own in packed.items() if own != rank},
        "alpha_pattern": {name: alpha * own / rank for name, own in packed.items() if own != rank},
    }


def merged(weights: Weights, config: Settings) -> Weights:
    def weight(merge: adapters.Merge) -> Weight:
        base = weights[merge.base]
        load = partial(merge.apply, lambda name: weights[name].load(), config)
        return Weight(base.shape, torch.float32, load) if merge.updates else base

    return {name: weight(merge) for name, merge in _merges(weights, config).items()}


def write_adapter(folder: Path, weights: Weights, config: Settings, dtype: torch.dtype | None) -> None:
    if config.get("bias", "none") != "none":
        raise ConfigError("This job has also trained the model's biases, which an adapter would lack. Merge it.")
    tensors = {
        re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name): weight.load().to(dtype or weight.dtype)
        for name, weight in weights.items()
        if adapters.is_adapter(name)
    }
    write_file(folder / "adapter_model.safetensors", tensors)
    write_json(folder / "adapter_config.json", {**config, "inference_mode": True})


def _merges(weights: Weights, config: Settings) -> dict[str, adapters.Merge]:
    return adapters.merges({name: weight.shape for name, weight in weights.items()}, config)


def _ending(parameter: str) -> str:
    return ".".join(parameter.split(".")[-2:])
