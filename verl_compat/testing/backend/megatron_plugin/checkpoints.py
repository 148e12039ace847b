"""Lets a checkpoint load with torch's Adam, where verl and Megatron count on Transformer Engine's."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager


@contextmanager
def with_plain_adam() -> Iterator[None]:
    set_states = DistributedOptimizer._set_main_param_and_optimizer_states
    state_dict = DistributedOptimizer.state_dict
    load = MegatronCheckpointManager.load_checkpoint

    def set_states_and_keep_step(optimizer: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        # torch's Adam has a step for each parameter, which Megatron has restored by now.
        own = optimizer._get_main_param_and_optimizer_states(parameter)
        set_states(optimizer, parameter, {**tensors, **({"step": own["step"]} if "step" in own else {})})

    def state_dict_from_the_start(optimizer: Any) -> Any:
        # Megatron asks for the step, and torch's Adam has no state before its first.
        adam = optimizer.optimizer
        for group in adam.param_groups if not adam.state else ():
            for parameter in group["params"]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return state_dict(optimizer)

    def load_checkpoint(*args: Any, **options: Any) -> Any:
        # verl imports it only to allow its optimizer's class in torch.load.
        sys.modules["transformer_engine"] = engine = mock.Mock(spec=["pytorch"])
        engine.pytorch.optimizers.fused_adam.FusedAdam = torch.optim.AdamW
        try:
            return load(*args, **options)
        finally:
            del sys.modules["transformer_engine"]

    with (
        mock.patch.object(DistributedOptimizer, "_set_main_param_and_optimizer_states", set_states_and_keep_step),
        mock.patch.object(DistributedOptimizer, "state_dict", state_dict_from_the_start),
        mock.patch.object(MegatronCheckpointManager, "load_checkpoint", load_checkpoint),
    ):
        yield
