"""Paged attention in plain torch. It reads vLLM's block tables, so a stale cache gives stale numbers."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import scaled_dot_product_attention

if TYPE_CHECKING:
    from vllm.v1.attention.backends.utils import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import AttentionSpec


_cpu = importlib.import_module("vllm.v1.attention.backends.cpu_attn")
# Renamed in vLLM 0.12. vLLM accepts only backends whose name it knows, so ours keeps this one's.
_CpuBackend: Any = getattr(_cpu, "CPUAttentionBackend", None) or _cpu.TorchSDPABackend


@dataclass(frozen=True)
class Requests:
    """Requests that are attended to in one padded call."""

    # Request x query: the place in the step's flat list of tokens, and whether that is a token or padding.
    tokens: torch.Tensor
    is_token: torch.Tensor
    # Request x key: the place in the cache.
    slots: torch.Tensor
    # Request x query x key: how far back the key lies.
    distance: torch.Tensor


@dataclass(frozen=True)
class Step:
    slot_mapping: torch.Tensor
    groups: list[Requests]


class Builder(_cpu.AttentionMetadataBuilder):  # type: ignore[name-defined]
    def __init__(self, kv_cache_spec: AttentionSpec, *_: object, **__: object) -> None:
        self.kv_cache_spec = kv_cache_spec

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common, size = common_attn_metadata, self.kv_cache_spec.block_size
        starts = common.query_start_loc[: common.num_reqs + 1].long()
        counts, lengths = starts.diff(), common.seq_lens[: common.num_reqs].long()
        groups = []
        # Apart, or every decoding request would be padded to the longest prompt.
        for chosen in (counts == 1, counts > 1):
            if not chosen.any():
                continue
            count, length = counts[chosen, None], lengths[chosen, None]
            queries, keys = torch.arange(int(count.max())), torch.arange(int(length.max()))
            offsets = torch.minimum(queries, count - 1)
            blocks = common.block_table_tensor[: common.num_reqs][chosen].long()
            groups.append(
                Requests(
                    tokens=starts[:-1][chosen, None] + offsets,
                    is_token=queries < count,
                    slots=blocks[:, keys // size] * size + keys % size,
                    distance=(length - count + offsets)[..., None] - keys,
                )
            )
        return Step(common.slot_mapping[: common.num_actual_tokens].long(), groups)


class Attention(_cpu.AttentionImpl):  # type: ignore[name-defined]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: object = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: object = None,
        **_: object,
    ) -> None:
        extras = (alibi_slopes, logits_soft_cap, kv_sharing_target_layer_name, sinks)
        if attn_type != "decoder" or kv_cache_dtype != "auto" or any(extra is not None for extra in extras):
            raise NotImplementedError(
                "cpu_cluster has only plain causal attention for vLLM: no encoder, ALiBi, soft cap, sinks, "
                "or shared or quantized KV cache. Test with a model such as Qwen2 or Llama."
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype

    def forward(
        self,
        layer: object,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        **_: object,
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        keys, values = kv_cache.flatten(1, 2)
        written = attn_metadata.slot_mapping
        keys[written], values[written] = key[: len(written)], value[: len(written)]
        for group in attn_metadata.groups:
            visible = group.distance >= 0
            if self.sliding_window:
                visible &= group.distance < self.sliding_window
            heads_first = (
                part.transpose(1, 2) for part in (query[group.tokens], keys[group.slots], values[group.slots])
            )
            mixed = scaled_dot_product_attention(*heads_first, visible[:, None], scale=self.scale, enable_gqa=True)
            output[group.tokens[group.is_token]] = mixed.transpose(1, 2)[group.is_token]
        return output


class Backend(_CpuBackend):
    accept_output_buffer = True
    forward_includes_kv_cache_update = True

    @classmethod
    def validate_head_size(cls, head_size: int) -> None:
        """Any size will do."""

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []

    @classmethod
    def get_required_kv_cache_layout(cls) -> None:
        return None

    @staticmethod
    def get_impl_cls() -> type:
        return Attention

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_kv_cache_shape(blocks: int, block_size: int, heads: int, head_size: int, **_: object) -> tuple[int, ...]:
        return 2, blocks, block_size, heads, head_size
