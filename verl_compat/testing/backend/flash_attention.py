"""flash-attn's two kernels in plain torch. transformers' and verl's code around them, Ulysses too, stays their own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType
from unittest import mock

import torch
import wrapt
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel, modeling_flash_attention_utils as utils

NAME = "flash_attention_2"


@contextmanager
def applied() -> Iterator[None]:
    check = PreTrainedModel._check_and_adjust_attn_implementation
    # transformers 5 has a third kernel, for a paged cache.
    paged = [None] if hasattr(utils, "_flash_with_kvcache_fn") else []
    kernels = (padded, packed, *paged, utils._pad_input, utils._unpad_input)

    def accept(model: PreTrainedModel, attn_implementation: str | None, *args: object, **options: object) -> str:
        return NAME if attn_implementation == NAME else check(model, attn_implementation, *args, **options)

    wrapt.register_post_import_hook(_complete_qwen_vl, "verl.models.transformers.qwen2_vl")
    with (
        mock.patch.object(PreTrainedModel, "_check_and_adjust_attn_implementation", accept),
        mock.patch.object(utils, "_lazy_imports", lambda *_, **__: kernels),
    ):
        yield


def _complete_qwen_vl(module: ModuleType) -> None:
    """verl's attention for Qwen's vision models calls the kernel itself, and names it only where flash-attn imports."""
    flags = "_flash_supports_window_size", "_flash_supports_deterministic", "_flash_use_top_left_mask"
    vars(module).update(dict.fromkeys(flags, False), flash_attn_varlen_func=packed)


def padded(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    """The last three axes are tokens, heads and features."""
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError(f"Flash attention takes only float16 and bfloat16, and got {q.dtype}.")
    if window_size or softcap or (causal and q.size(-3) != k.size(-3)):
        raise NotImplementedError("cpu_cluster's flash attention has no sliding window, soft cap or cache.")
    parts = (part.transpose(-3, -2) for part in (q, k, v))
    mixed = scaled_dot_product_attention(*parts, None, dropout_p, causal, scale=softmax_scale, enable_gqa=True)
    return mixed.transpose(-3, -2).contiguous()


def packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    """transformers passes only the options that it finds in this signature."""
    options = dropout_p, softmax_scale, causal, window_size, softcap
    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([padded(q[a:b], k[c:d], v[c:d], *options) for (a, b), (c, d) in bounds])
