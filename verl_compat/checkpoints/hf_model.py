"""Makes the workers save all that an export needs, and an `hf_model` that has LoRA merged in.

All of this runs in the worker.
"""

from __future__ import annotations

import json
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.checkpoints import adapters
from verl_compat.checkpoints.saved_models import Settings
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from verl_compat.installed.protocols import Original


def install(_process: object) -> None:
    for each in (_record_adapter, _save_config):
        # A worker has imported the manager that it uses, and may be unable to import the other.
        if each.target.partition(":")[0] in sys.modules:
            each.apply()


@patch("verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager.save_checkpoint")
def _save_config(save: Any, local_path: str, *args: object, **options: object) -> object:
    """From 0.9.0 a checkpoint in Megatron's own format has neither the model's config nor its tokenizer."""
    result, manager = save(local_path, *args, **options), save.__self__
    save_config = getattr(manager, "_save_hf_config_and_tokenizer", None)
    if save_config and manager.should_save_model and not manager.should_save_hf_model:
        save_config(local_path)
    return result


@patch("verl.utils.checkpoint.fsdp_checkpoint_manager:FSDPCheckpointManager.save_checkpoint")
def _record_adapter(save: Any, local_path: str | None, *args: object, **options: object) -> object:
    """An export needs all of LoRA's settings. verl records some of them, and only on some releases."""
    manager = save.__self__
    peft = getattr(manager.model, "peft_config", {}).get("default")
    if peft is None or local_path is None or manager.rank != 0:
        return save(local_path, *args, **options)
    settings = {key: sorted(value) if isinstance(value, set) else value for key, value in peft.to_dict().items()}
    with ExitStack() as undo:
        if getattr(manager, "should_save_hf_model", False):
            undo.enter_context(_merge_adapter.apply(settings, manager.model.config, Path(local_path), undo))
        result = save(local_path, *args, **options)
    Path(local_path, adapters.CONFIG_FILE).write_text(json.dumps(settings, indent=2, default=str) + "\n", "utf-8")
    return result


@patch("verl.utils.checkpoint.fsdp_checkpoint_manager:get_fsdp_full_state_dict", only_there=True)
def _merge_adapter(
    peft: Settings,
    config: PretrainedConfig,
    role: Path,
    after: ExitStack,
    gather: Original,
    *args: object,
    **options: object,
) -> object:
    """With LoRA, `hf_model` has PEFT's names for all weights, and transformers loads it as a random model."""
    state = gather(*args, **options)
    try:
        merges = adapters.merges({name: tuple(tensor.shape) for name, tensor in state.items()}, peft)
    except ConfigError as error:
        # The shards are saved, so the job goes on.
        warnings.warn(f"{role / 'huggingface'} gets no weights. {error}", VerlCompatWarning, stacklevel=1)
        after.callback(_remove_weights, role)
        return state
    ends = [merge for name, merge in merges.items() if name.endswith(("lm_head.weight", "embed_tokens.weight"))]
    if any(merge.updates or adapters.is_adapter(merge.base) for merge in ends):
        # The two are no longer equal, and a tied model would keep only one.
        for part in (config, config.get_text_config()):
            after.callback(setattr, part, "tie_word_embeddings", getattr(part, "tie_word_embeddings", False))
            part.tie_word_embeddings = False
    return {name: merge.apply(state.pop, peft) for name, merge in merges.items()}


def _remove_weights(role: Path) -> None:
    for file in role.glob("huggingface/model*.safetensors*"):
        file.unlink()
