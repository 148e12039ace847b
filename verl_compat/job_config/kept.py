"""Settles the config of a job that keeps its own verl beside the installed vLLM and transformers."""

from __future__ import annotations

import os
import re
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from verl_compat.catalog import replaced_code
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed import choices, traits
from verl_compat.installed.choices import put
from verl_compat.installed.detection import detect
from verl_compat.installed.packages import at_least
from verl_compat.installed.source import ALLOW_LOSS, KEPT
from verl_compat.job_config.engines import ROLLOUT

#: The files in which verl names the model types that it was written for.
_MODEL_LISTS = ("utils/flops_counter.py", "models/transformers/monkey_patch.py")
#: The files in which vLLM declares the options of its server.
_OPTION_LISTS = ("engine/arg_utils.py", "entrypoints/openai/cli_args.py")
#: Options that vLLM has removed, and what does their work when they are on. Its V1 engine never swapped.
_REMOVED_OPTIONS = {"disable_mm_preprocessor_cache": {"mm_processor_cache_gb": 0}, "swap_space": {}}
#: By the section of a model: the roles that run it.
_ROLES = {
    "actor_rollout_ref.model": ("actor_rollout_ref.actor", "actor_rollout_ref.ref"),
    "critic.model": ("critic",),
    "reward_model.model": ("reward_model",),
}


def adjust(config: DictConfig) -> None:
    """It does nothing for any other job."""
    if KEPT not in os.environ:
        return
    shared, name = config.actor_rollout_ref, choices.rollout_name(config)
    section, reward = choices.reward_model_section(config)
    served = {ROLLOUT: name, f"{section}.rollout": reward.get("enable") and OmegaConf.select(reward, "rollout.name")}
    for key, engine in served.items():
        if engine in ("sglang", "trtllm"):
            raise ConfigError(f"--keep serves rollouts with vLLM, and not with {engine}. Set {key}.name=vllm.")
    if name == "vllm":
        if (not shared.hybrid_engine or OmegaConf.select(config, "rollout.nnodes")) and not traits.PUSHES_WEIGHTS:
            raise ConfigError(
                f"For servers on their own GPUs, verl {detect().version} loads weights into vLLM in a way that the "
                "installed vLLM has lost. With --keep, its servers must share the trainer's GPUs."
            )
        _refuse_lost_changes(is_sync=shared.rollout.get("mode") == "sync")
        _update_vllm_options(config)
    used = {
        "critic.model": choices.needs_critic(config),
        "reward_model.model": config.get("reward_model", {}).get("enable"),
    }
    for model in _ROLES:
        if used.get(model, True):
            _unpack_unknown_model(config, model)
    if shared.actor.get("strategy") == "megatron" and not traits.NAMES_MEGATRON_FORMAT:
        _refuse_newer_megatron()


@cache
def knows(model_type: str) -> bool:
    files = [file for name in _MODEL_LISTS if (file := detect().path / name).is_file()]
    return any(f'"{model_type}"' in file.read_text("utf-8") for file in files)


def _unpack_unknown_model(config: DictConfig, model: str) -> None:
    """A newer kind of attention may run across packed samples. Unpacked, the numbers are right and a step is slower."""
    switches = [f"{section}.use_remove_padding" for section in (model, *_ROLES[model])]
    if not (packed := [key for key in switches if OmegaConf.select(config, key)]):
        return
    from transformers import PretrainedConfig

    try:
        kind = PretrainedConfig.get_config_dict(OmegaConf.select(config, f"{model}.path"))[0].get("model_type")
    except OSError:
        # Only the workers can read it, and they check it too.
        return
    if kind is None or knows(kind):
        return
    cause = f"verl {detect().version} does not know models of type {kind}, so it cannot be trusted to pack samples."
    for key in (f"{role}.ulysses_sequence_parallel_size" for role in _ROLES[model]):
        if (OmegaConf.select(config, key) or 1) > 1:
            raise ConfigError(f"{cause} Ulysses needs packed samples. Set {key}=1.")
    warnings.warn(f"{cause} {packed[0]} is turned off.", VerlCompatWarning, stacklevel=1)
    for key in packed:
        put(config, key, False)


def _refuse_newer_megatron() -> None:
    """The job might train, and would stop at its first save."""
    if at_least("megatron-core", 0, 16):
        raise ConfigError(
            f"verl {detect().version} saves Megatron's optimizer in a form that megatron-core from 0.16 no "
            "longer writes or reads. Keep the project's megatron-core too: pip install --no-deps megatron-core==0.14.0"
        )


def _refuse_lost_changes(*, is_sync: bool) -> None:
    changed = [
        name for name in replaced_code.changed_in(detect().path) if name.startswith(replaced_code.SYNC) == is_sync
    ]
    if changed and not os.environ.get(ALLOW_LOSS):
        raise ConfigError(
            f"This fork of verl has changed {', '.join(changed)} in {replaced_code.FOLDER}. With --keep, the installed "
            f"verl's code runs in place of that. Give vLLM's options in {ROLLOUT}.engine_kwargs.vllm, and pass "
            "--allow-loss if the job needs nothing else of those changes."
        )


def _update_vllm_options(config: DictConfig) -> None:
    """The server would stop on an unknown option only after the workers have loaded their models."""
    section = f"{ROLLOUT}.engine_kwargs.vllm"
    options = OmegaConf.select(config, section) or {}
    for name, value in list(options.items()):
        if value is None or _vllm_has(name):
            continue
        if name not in _REMOVED_OPTIONS:
            raise ConfigError(f"The installed vLLM has no option {name}. Remove {section}.{name}, or rename it.")
        options[name] = None
        for new, new_value in _REMOVED_OPTIONS[name].items() if value else ():
            put(config, f"{section}.{new}", new_value)


def _vllm_has(option: str) -> bool:
    """Importing vLLM takes seconds, so this reads its source. It is true where that cannot tell."""
    spec = find_spec("vllm")
    files = [Path(spec.origin).parent / name for name in _OPTION_LISTS] if spec and spec.origin else []
    if not files or not all(file.is_file() for file in files):
        return True
    word = re.escape(option.partition(".")[0].replace("-", "_").removeprefix("no_"))
    return any(
        re.search(rf"\b{word}\b", file.read_text("utf-8").replace("-", "_").replace("__", " ")) for file in files
    )
