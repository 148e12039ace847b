"""Lets megatron-core and mbridge run on the CPU. Their model, schedule, optimizer and checkpoints stay their own."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

_FP8_KERNEL = "mbridge.models.ext.deepseek_v3.kernel"


def _no_fp8(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("cpu_cluster cannot read FP8 weights.")


def _set_rng_state(state: Any, **_: Any) -> None:
    import torch

    torch.set_rng_state(state)


@contextmanager
def when_initialized() -> Iterator[None]:
    """CUDA is pretended only in a process that has become a Megatron rank."""
    from megatron.core import parallel_state

    initialize = parallel_state.initialize_model_parallel

    def initialize_on_cpu(*args: Any, **options: Any) -> None:
        from verl_compat.testing.backend.megatron_plugin import checkpoints, cuda, layers

        stack.enter_context(cuda.sent_to_cpu())
        stack.enter_context(mock.patch("megatron.core.tensor_parallel.random._set_cuda_rng_state", _set_rng_state))
        stack.enter_context(layers.in_place_of_transformer_engine())
        stack.enter_context(checkpoints.with_plain_adam())
        initialize(*args, **options)

    with ExitStack() as stack:
        # mbridge always imports this module, which is written in Triton.
        sys.modules.setdefault(_FP8_KERNEL, mock.Mock(spec=["weight_dequant"], weight_dequant=_no_fp8))
        stack.enter_context(mock.patch.object(parallel_state, "initialize_model_parallel", initialize_on_cpu))
        yield
