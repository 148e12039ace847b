"""Keeps the weights that Megatron has loaded without its optimizer. This runs in the worker."""

from __future__ import annotations

import sys
from typing import Any

from verl_compat.installed.patching import patch


def install(_process: object) -> None:
    # Only a worker that trains with Megatron can import it, and has done so.
    if _copy_to_optimizer.target.partition(":")[0] in sys.modules:
        _copy_to_optimizer.apply()


@patch("verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager.load_checkpoint")
def _copy_to_optimizer(load: Any, *args: object, **options: object) -> object:
    """The optimizer has its own float32 weights. Unless they are loaded too, its next step brings the old ones back."""
    result, manager = load(*args, **options), load.__self__
    if manager.optimizer is not None and not manager.should_load_optimizer:
        manager.optimizer.reload_model_params()
    return result
