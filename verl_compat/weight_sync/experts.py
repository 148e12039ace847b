"""Makes an FSDP worker send a mixture's experts in the form that its checkpoint has. This runs in the worker.

transformers 5 packs the experts of a layer into one tensor. vLLM passes over such a tensor without a word, and then
samples with experts that are random or stale.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from verl_compat.installed import traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from verl_compat.installed.protocols import Original


def prepare(*, engine: bool) -> None:
    """Before the worker builds its models."""
    if _packs_experts():
        (_give_experts if engine else _watch_rollout).apply()


def one_by_one(weights: Iterable[tuple[str, Tensor]], model: Module) -> Iterator[tuple[str, Tensor]]:
    """Only one layer's experts are held at a time."""
    for name, tensor in weights:
        if ".experts." in name and tensor.dim() == 3 and _packs_experts():
            from transformers.core_model_loading import revert_weight_conversion

            stored = revert_weight_conversion(model, {name: tensor})
            yield from ((stored_name, part.contiguous()) for stored_name, part in stored.items())
        else:
            yield name, tensor


def _packs_experts() -> bool:
    return find_spec("transformers.core_model_loading") is not None


@patch("verl.workers.engine.fsdp.transformer_impl:FSDPEngine.get_per_tensor_param", when=traits.ENGINE_WORKERS)
def _give_experts(give: Any, *args: object, **options: object) -> tuple[Iterator[tuple[str, Tensor]], object]:
    """verl unpacks the experts of transformers 5 only from 0.9.0, and not when it merges a LoRA adapter."""
    weights, adapter = give(*args, **options)
    return one_by_one(weights, give.__self__.module), adapter


@patch("verl.workers.fsdp_workers:ActorRolloutRefWorker._build_rollout", when=traits.LEGACY_WORKERS)
def _watch_rollout(build: Any, *args: object, **options: object) -> None:
    """A legacy worker syncs in one method, so its experts can be unpacked only where the rollout gets them."""
    build(*args, **options)
    _send_experts.on(build.__self__.rollout, build.__self__)


@patch("verl.workers.rollout.base:BaseRollout.update_weights", when=traits.LEGACY_WORKERS)
async def _send_experts(
    worker: Any, update: Original, weights: Iterable[tuple[str, Tensor]], *args: object, **options: object
) -> None:
    """A legacy worker sends the experts of transformers 5 packed, which vLLM ignores."""
    await update(one_by_one(weights, worker.actor_module_fsdp), *args, **options)
