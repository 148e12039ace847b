"""The few compiled operators that vLLM calls even when its custom operators are off."""

from __future__ import annotations

import torch
from torch.nn.functional import silu


def _slot_mapping(
    starts: torch.Tensor, positions: torch.Tensor, blocks: torch.Tensor, slots: torch.Tensor, block_size: int
) -> None:
    requests = torch.repeat_interleave(starts.diff().long())
    places = positions[: len(requests)]
    slots[: len(requests)] = blocks[requests, places // block_size] * block_size + places % block_size


def _silu_and_mul(output: torch.Tensor, both: torch.Tensor) -> None:
    gate, value = both.chunk(2, dim=-1)
    output.copy_(silu(gate) * value)


def install() -> None:
    vars(torch.ops._C).update(
        init_cpu_memory_env=lambda nodes: None,
        compute_slot_mapping_kernel_impl=_slot_mapping,
        silu_and_mul=_silu_and_mul,
    )
