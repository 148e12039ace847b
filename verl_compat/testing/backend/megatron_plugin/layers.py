"""Transformer Engine's layers in plain torch, with its names for the weights, which verl and mbridge rely on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch.nn.functional import rms_norm, scaled_dot_product_attention


class Norm(torch.nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        if config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma:
            raise NotImplementedError("cpu_cluster has only plain RMSNorm for Megatron. Test with Qwen2 or Llama.")
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel


class NormAndLinear(ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = Norm(config, input_size).weight

    def forward(self, hidden: torch.Tensor) -> Any:
        weight = self.layer_norm_weight
        return super().forward(rms_norm(hidden, weight.shape, weight, self.config.layernorm_epsilon))


class Attention(torch.nn.Module):
    def __init__(self, config: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        if config.context_parallel_size > 1 or config.window_size:
            raise NotImplementedError("cpu_cluster has no context parallelism or sliding window for Megatron.")
        self.scale, self.dropout = softmax_scale, config.attention_dropout

    def forward(self, query: Any, key: Any, value: Any, *_: Any, packed_seq_params: Any = None, **__: Any) -> Any:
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
def in_place_of_transformer_engine() -> Iterator[None]:
    with mock.patch.multiple(gpt_layer_specs, TESpecProvider=Layers, TENorm=Norm, HAVE_TE=True, create=True):
        yield
