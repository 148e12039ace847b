"""vLLM's LoRA kernels for the CPU, taking the input that those for a GPU take."""

from __future__ import annotations

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class Kernels(PunicaWrapperCPU):
    def _apply_expand(self, y: Tensor, x: Tensor, weights: Tensor, *args: object, **options: object) -> None:
        # With tensor parallelism vLLM 0.24 passes a copy from each rank, side by side. A GPU reads the first.
        super()._apply_expand(y, x[..., : weights.shape[-1]], weights, *args, **options)
