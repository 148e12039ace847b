"""For code that names CUDA, as Megatron does in hundreds of places. Here that name means the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch.utils._device import _device_constructors

from verl_compat.testing.backend.device import MISSING_FUNCTIONS

_FACTORIES = ("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like")


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def swapped(value: Any) -> Any:
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    @wraps(function)
    def call(*args: Any, pin_memory: bool = False, **options: Any) -> Any:
        return function(*map(swapped, args), **{name: swapped(value) for name, value in options.items()})

    return call


def _same(self: Any, *_: Any, **__: Any) -> Any:
    return self


def _type_name(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
    """The optimizer sorts parameters by names such as torch.cuda.BFloat16Tensor."""
    result = torch._C.TensorBase.type(tensor, *args, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


@contextmanager
def sent_to_cpu() -> Iterator[None]:
    # `with torch.device(...)` lists the factories once. It must find torch's own, or it would have no effect on them.
    _device_constructors()
    random_state: dict[str, Any] = {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    shared = {name: getattr(torch.cpu, name) for name in ("synchronize", "Stream", "stream", "current_stream")}
    factories: dict[str, Any] = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    changes = (
        mock.patch.dict(vars(torch.cuda), {**MISSING_FUNCTIONS, **shared, **random_state}),
        mock.patch.multiple(torch.cuda.random, **random_state),
        mock.patch.multiple(torch, **factories),
        mock.patch.multiple(torch.Tensor, cuda=_same, to=_on_cpu(torch.Tensor.to), type=_type_name),
        mock.patch.object(torch.nn.Module, "cuda", _same),
    )
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield
