"""The batches that go to the workers, and the metrics that come back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from verl_compat.installed.protocols import Batch

Value = TypeVar("Value")
SEQUENCE_KEYS = ("input_ids", "attention_mask", "position_ids", "responses")
LOSSES = ("actor/pg_loss", "actor/kl_loss", "critic/vf_loss")
# Reported by some releases only, so that a program which read them would break on the others.
NOT_PORTABLE = (
    "actor/loss",
    "critic/loss",
    "actor/entropy",
    "actor/entropy_loss",
    "perf/max_memory_allocated_gb",
    "perf/max_memory_reserved_gb",
    "perf/cpu_memory_used_gb",
)
NOT_PORTABLE_PREFIXES = ("actor/perf/", "critic/perf/", "rollout_corr/")


def shallow_copy(batch: Batch) -> Batch:
    """verl adds keys to the batches that it is given."""
    from verl import DataProto

    if not isinstance(batch, DataProto):
        raise TypeError(f"Expected a DataProto, got {type(batch).__name__}.")
    if len(batch) == 0:
        raise ValueError("The batch is empty.")
    tensors = None if batch.batch is None else batch.batch.clone(recurse=False)
    return DataProto(tensors, dict(batch.non_tensor_batch), dict(batch.meta_info))


def for_workers(batch: Batch, temperature: float, needed: Iterable[str] = ()) -> Batch:
    """A copy with the keys that one release or another wants, and that follow from the rest."""
    batch = shallow_copy(batch)
    tensors = batch.batch
    if missing := [key for key in (*SEQUENCE_KEYS, *needed) if tensors is None or key not in tensors]:
        raise ValueError(f"The batch lacks {', '.join(missing)}.")
    tensors.setdefault("prompts", tensors["input_ids"][:, : -tensors["responses"].shape[1]])
    tensors.setdefault("response_mask", response_attention(batch))
    batch.meta_info.update(temperature=temperature, global_token_num=tensors["attention_mask"].sum(-1).tolist())
    return batch


def response_attention(batch: Batch) -> Tensor:
    """1 for every token of the response, a tool's included, and 0 for padding."""
    return batch.batch["attention_mask"][:, -batch.batch["responses"].shape[1] :]


def evenly(call: Callable[[Batch], Batch], multiple: int, batch: Batch) -> Batch:
    """`call(batch)` for a verl function that can split only a multiple of so many rows."""
    size = len(batch)
    if size % multiple == 0:
        return call(batch)
    return call(batch.select_idxs([row % size for row in range(size + -size % multiple)]))[:size]


def flattened(reported: dict[str, object]) -> dict[str, list[float]]:
    """Every value of every metric, whether it came by rank, by optimizer step or by micro-batch."""
    return {name: list(_flat(value)) for name, value in reported.items()}


def add_up_losses(reported: dict[str, list[float]], divisor: int) -> None:
    """Turn shares of a loss into its mean over the optimizer steps."""
    for name in reported.keys() & LOSSES:
        reported[name] = [sum(reported[name]) / divisor]


def summary(reported: dict[str, list[float]]) -> dict[str, float]:
    """Reduce by verl's rule. A metric that verl does not know, from a custom loss say, is kept."""
    return {
        name: max(values) if "max" in name else min(values) if "min" in name else fmean(values)
        for name, values in portable(reported).items()
    }


def portable(metrics: dict[str, Value]) -> dict[str, Value]:
    # The legacy actor of 0.7 reports a KL loss of zero when there is none.
    hidden = NOT_PORTABLE if "actor/kl_coef" in metrics else (*NOT_PORTABLE, "actor/kl_loss")
    return {
        name: value
        for name, value in metrics.items()
        if name not in hidden and not name.startswith(NOT_PORTABLE_PREFIXES)
    }


def _flat(value: Any) -> Iterator[float]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flat(item)
    else:
        yield float(value.aggregate() if hasattr(value, "aggregate") else value)
