"""The `export` function. It loads torch only once its arguments are in order."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from verl_compat.checkpoints import adapters, base_models, output_folder, overwriting, record, resuming, saved_models
from verl_compat.errors import ConfigError, UnavailableError

if TYPE_CHECKING:
    import torch

    from verl_compat.exporting.weights import Weights

DTYPES = ("bfloat16", "float16", "float32")
LORA = ("merge", "adapter")
_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")
_WEIGHT_FILES = ("*.safetensors", "*.index.json", "pytorch_model*.bin", ".*")


def export(
    checkpoint: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    lora: Literal["merge", "adapter"] = "merge",
    dtype: str | torch.dtype | None = None,
    lora_alpha: float | None = None,
    base_model: str | os.PathLike[str] | None = None,
) -> Path:
    """Write the actor of a `global_step_N` folder as a Hugging Face model, and return `folder`.

    `lora="adapter"` writes only a LoRA adapter, for PEFT. Without `dtype`, no weight is rounded. `lora_alpha` and
    `base_model` are for a checkpoint that does not record them; the error says when they are needed.

    An older checkpoint records at most the rank and alpha. If its job began from an adapter with other settings, such
    as `use_rslora`, first copy that `adapter_config.json` to `actor/peft_config.json` in the checkpoint.
    """
    if lora not in LORA:
        raise ConfigError(f"lora must be 'merge' or 'adapter'; got {lora!r}.")
    if dtype is not None and (dtype := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ConfigError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}.")
    role, target = _role_in(_local("The checkpoint", checkpoint)), _local("The folder", folder)
    base = None if base_model is None else os.fspath(base_model)
    try:
        _write(role, target, as_adapter=lora == "adapter", dtype_name=dtype, alpha=lora_alpha, base=base)
    except ModuleNotFoundError as error:
        raise UnavailableError(f"An export needs {error.name}. Install it, or run where verl is installed.") from error
    except OSError as error:
        raise ConfigError(f"Cannot export {role} to {target}: {error}") from error
    return target


def _write(
    role: Path, target: Path, *, as_adapter: bool, dtype_name: str | None, alpha: float | None, base: str | None
) -> None:
    import torch

    from verl_compat.exporting import folder, lora, model

    dtype = getattr(torch, dtype_name) if dtype_name else None
    if not ((small_files := _huggingface(role)) / "config.json").is_file():
        small_files = _base_folder(base, f"{role} has no config and no tokenizer")
    weights = _weights_in(role, small_files)
    if has_adapter := any(map(adapters.is_adapter, weights)):
        base = base or record.base_model_in(role.parent) or lora.recorded(role).get("base_model_name_or_path")
        if base and Path(base).expanduser().resolve() == target:
            raise ConfigError(f"{target} is the model that the adapter was trained on. Give another folder.")
        is_alone = all(map(adapters.is_adapter, weights))
        if is_alone and not as_adapter and lora.recorded(role).get("init_lora_weights") not in _KEEP_THE_BASE:
            raise ConfigError(
                f"{role} lacks the base weights, which its init_lora_weights changed. Export the adapter."
            )
        if is_alone and not (as_adapter and "target_modules" in lora.recorded(role)):
            weights = _base_weights(role, base) | weights
        config = lora.settings(role, weights, alpha) | {"base_model_name_or_path": base}
    elif as_adapter:
        raise ConfigError(f"{role} holds no LoRA adapter. Leave lora out, to export its whole weights.")
    with folder.drafting(target) as draft:
        _copy_small_files(small_files, draft)
        model.check_tokenizer(draft)
        if as_adapter:
            # With a config of its own, the folder would pass for a whole model.
            (draft / "config.json").unlink()
            lora.write_adapter(draft, weights, config, dtype)
        elif has_adapter:
            model.write(draft, lora.merged(weights, config), dtype or torch.float32)
        else:
            model.write(draft, weights, dtype)


def _local(what: str, path: str | os.PathLike[str]) -> Path:
    output_folder.refuse_remote(what, os.fspath(path))
    return Path(path).expanduser().resolve()


def _role_in(checkpoint: Path) -> Path:
    """The actor's own folder will do too. verl's SFT trainers save in that form."""
    if not checkpoint.is_dir():
        raise ConfigError(f"There is no folder {checkpoint}. Give a checkpoint: a folder named global_step_N.")
    step = checkpoint.parent if checkpoint.name in overwriting.ROLES else checkpoint
    if overwriting.is_cut_off(step):
        raise ConfigError(
            f"A save into {step} has not ended. Wait for it. If it was cut off, resume the job or call Workers.load on "
            "the folder, which makes it whole."
        )
    role = checkpoint / "actor" if (checkpoint / "actor").is_dir() else checkpoint
    if not ((_huggingface(role) / "config.json").is_file() or (role / "model/dist_ckpt").is_dir()):
        latest = resuming.latest(checkpoint)
        raise ConfigError(
            f"{checkpoint} is a job's output folder. Give one of its checkpoints, such as {latest}."
            if latest
            else f"{role} has no huggingface/config.json. Give a global_step_N folder that still has its actor. If "
            "each node has a disk of its own, copy that folder from all of them into one."
        )
    return role


def _huggingface(role: Path) -> Path:
    """Megatron has it one level down from verl 0.9.0."""
    return role / ("model/huggingface" if (role / "model").is_dir() else "huggingface")


def _weights_in(role: Path, small_files: Path) -> Weights:
    from verl_compat.exporting import fsdp, megatron
    from verl_compat.exporting.weights import in_safetensors, read_json

    if (role / "adapter_checkpoint").is_dir():
        raise ConfigError(f"{role} has an adapter in the format of Megatron-Bridge. Export it with that library.")
    files = _huggingface(role)
    weights = (
        fsdp.read(role)
        or in_safetensors(files / "adapter", "adapter_model")
        or in_safetensors(files)
        or megatron.read(files.with_name("dist_ckpt"), read_json(small_files / "config.json"))
    )
    if not weights:
        raise ConfigError(f"{role} has no weights. Its job's checkpoint.save_contents must have model or hf_model.")
    return weights


def _base_weights(role: Path, base: str | None) -> Weights:
    from verl_compat.exporting import model
    from verl_compat.exporting.weights import in_safetensors

    folder = _base_folder(base, f"{role} holds only a LoRA adapter")
    # Megatron-Bridge names an adapter's weights as the files do, and FSDP as the living model does.
    is_of_fsdp = (role / "fsdp_config.json").is_file()
    return (model.as_trained(folder) if is_of_fsdp else {}) or in_safetensors(folder)


def _base_folder(base: str | None, why: str) -> Path:
    if base:
        with suppress(OSError, ValueError):
            return base_models.folder_of(base)
    raise ConfigError(
        f"{why}{f', and {base} was not found' if base else ''}. Pass the model that its job started from as "
        "base_model= or --base-model."
    )


def _copy_small_files(source: Path, draft: Path) -> None:
    from verl_compat.exporting.weights import read_json, write_json

    for file in source.iterdir():
        if file.name in saved_models.CONFIGS:
            write_json(draft / file.name, saved_models.completed(file.name, read_json(file)))
        elif file.is_file() and not any(map(file.match, _WEIGHT_FILES)):
            shutil.copyfile(file, draft / file.name)
        elif file.name == "additional_chat_templates":
            shutil.copytree(file, draft / file.name)
