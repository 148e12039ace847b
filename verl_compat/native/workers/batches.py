"""Turns the caller's padded DataProto into what verl's workers take, without changing it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

SEQUENCE_KEYS = ("input_ids", "attention_mask", "position_ids", "responses")


def shallow_copy(batch: Any) -> Any:
    """verl adds keys to the batches that it is given."""
    from verl import DataProto

    if not isinstance(batch, DataProto):
        raise TypeError(f"Expected a DataProto, got {type(batch).__name__}.")
    if len(batch) == 0:
        raise ValueError("The batch is empty.")
    tensors = None if batch.batch is None else batch.batch.clone(recurse=False)
    return DataProto(tensors, dict(batch.non_tensor_batch), dict(batch.meta_info))


def for_workers(batch: Any, temperature: float, needed: Iterable[str] = ()) -> Any:
    """A copy with the keys that one release or another wants, and that follow from the rest."""
    batch = shallow_copy(batch)
    tensors = batch.batch
    if missing := [key for key in (*SEQUENCE_KEYS, *needed) if tensors is None or key not in tensors]:
        raise ValueError(f"The batch lacks {', '.join(missing)}.")
    tensors.setdefault("prompts", tensors["input_ids"][:, : -tensors["responses"].shape[1]])
    tensors.setdefault("response_mask", response_attention(batch))
    batch.meta_info.update(temperature=temperature, global_token_num=tensors["attention_mask"].sum(-1).tolist())
    return batch


def response_attention(batch: Any) -> Any:
    """1 for every token of the response, a tool's included, and 0 for padding."""
    return batch.batch["attention_mask"][:, -batch.batch["responses"].shape[1] :]


def evenly(call: Callable[[Any], Any], multiple: int, batch: Any) -> Any:
    """`call(batch)` for a verl function that can split only a multiple of so many rows."""
    size = len(batch)
    if size % multiple == 0:
        return call(batch)
    return call(batch.select_idxs([row % size for row in range(size + -size % multiple)]))[:size]
