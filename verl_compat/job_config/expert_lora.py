"""Refuses LoRA on a mixture's experts where vLLM would sample without it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from verl_compat.errors import ConfigError
from verl_compat.installed import choices
from verl_compat.installed.packages import older_than, version_of
from verl_compat.weight_sync import lora

if TYPE_CHECKING:
    from omegaconf import DictConfig

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_LAYERS = (
    *(f"model.layers.1.mlp.experts.0.{name}_proj" for name in ("gate", "up", "down")),
    *(f"model.layers.1.block_sparse_moe.experts.0.w{number}" for number in "123"),
)


def check(config: DictConfig, read_sizes: Callable[[], Mapping[str, object]]) -> None:
    """For a job on vLLM. `read_sizes` gives the model's own config, which may take a download."""
    shared = config.actor_rollout_ref
    if not (choices.uses_lora(config) and choices.uses_fsdp(config)):
        return
    if not older_than("vllm", 0, 11, 1):
        return
    if shared.model.get("lora", {}).get("merge") or lora.needs_our_merge(config, own_gpus=not shared.hybrid_engine):
        return
    if not any(map(read_sizes().get, _COUNTS)):
        return
    targets, excluded = shared.model.target_modules, shared.model.get("exclude_modules")
    if any((targets == "all-linear" or _matches(targets, name)) and not _matches(excluded, name) for name in _LAYERS):
        raise ConfigError(
            f"vLLM {version_of('vllm')} ignores LoRA on a mixture's experts, and would sample from another policy than "
            "is trained. Set actor_rollout_ref.model.target_modules=[q_proj,k_proj,v_proj,o_proj]."
        )


def _matches(modules: str | Iterable[str] | None, layer: str) -> bool:
    """As peft reads them: a text is a pattern, and a list holds the ends of names."""
    if isinstance(modules, str):
        return re.fullmatch(modules, layer) is not None
    return any(f".{layer}".endswith(f".{end}") for end in modules or ())
