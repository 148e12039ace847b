"""Lets megatron-core and mbridge run on the CPU. Their model, schedule, optimizer and checkpoints stay their own.

The layers are Transformer Engine's in plain torch, with its names for the weights, which verl and mbridge rely on.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING
from unittest import mock

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch.nn.functional import rms_norm, scaled_dot_product_attention
from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager

from verl_compat.testing.backend.device import cuda_on_cpu

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig


@contextmanager
def applied() -> Iterator[None]:
    with (
        cuda_on_cpu(),
        mock.patch("megatron.core.tensor_parallel.random._set_cuda_rng_state", _set_rng_state),
        mock.patch.multiple(gpt_layer_specs, TESpecProvider=Layers, TENorm=Norm, HAVE_TE=True, create=True),
        _plain_adam(),
    ):
        yield


def _set_rng_state(state: torch.Tensor, **_: object) -> None:
    torch.set_rng_state(state)


class Norm(torch.nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        if config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma:
            raise NotImplementedError("cpu_cluster has only plain RMSNorm for Megatron. Test with Qwen2 or Llama.")
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel


class NormAndLinear(ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **options: object) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = Norm(config, input_size).weight

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = self.layer_norm_weight
        return super().forward(rms_norm(hidden, weight.shape, weight, self.config.layernorm_epsilon))


class Attention(torch.nn.Module):
    def __init__(self, config: TransformerConfig, softmax_scale: float | None = None, **_: object) -> None:
        super().__init__()
        if config.context_parallel_size > 1 or config.window_size:
            raise NotImplementedError("cpu_cluster has no context parallelism or sliding window for Megatron.")
        self.scale, self.dropout = softmax_scale, config.attention_dropout

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: object,
        packed_seq_params: PackedSeqParams | None = None,
        **__: object,
    ) -> torch.Tensor:
        if packed_seq_params is None:
            return self._causal(query, key, value).flatten(2)
        bounds = pairwise(packed_seq_params.cu_seqlens_q_padded.tolist())
        return torch.cat([self._causal(query[a:b], key[a:b], value[a:b]) for a, b in bounds])

    def _causal(self, *tokens_first: torch.Tensor) -> torch.Tensor:
        parts = (part.movedim(0, -2) for part in tokens_first)
        dropout = self.dropout if self.training else 0.0
        mixed = scaled_dot_product_attention(*parts, None, dropout, True, scale=self.scale, enable_gqa=True)
        return mixed.movedim(-2, 0)


class Layers(LocalSpecProvider):
    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return NormAndLinear

    def layer_norm(self, rms_norm: bool = False, for_qk: bool = False) -> type:
        return Norm

    def core_attention(self) -> type:
        return Attention


@contextmanager
def _plain_adam() -> Iterator[None]:
    """Lets a checkpoint load with torch's Adam, where verl and Megatron count on Transformer Engine's."""
    set_states = DistributedOptimizer._set_main_param_and_optimizer_states
    state_dict = DistributedOptimizer.state_dict
    load = MegatronCheckpointManager.load_checkpoint

    def set_states_and_keep_step(
        optimizer: DistributedOptimizer, parameter: torch.Tensor, tensors: dict[str, torch.Tensor]
    ) -> None:
        # torch's Adam has a step for each parameter, which Megatron has restored by now.
        own = optimizer._get_main_param_and_optimizer_states(parameter)
        set_states(optimizer, parameter, {**tensors, **({"step": own["step"]} if "step" in own else {})})

    def state_dict_from_the_start(optimizer: DistributedOptimizer) -> object:
        # Megatron asks for the step, and torch's Adam has no state before its first.
        adam = optimizer.optimizer
        for group in adam.param_groups if not adam.state else ():
            for parameter in group["params"]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return state_dict(optimizer)

    def load_checkpoint(*args: object, **options: object) -> object:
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
