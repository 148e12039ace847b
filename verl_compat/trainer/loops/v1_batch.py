"""The v1 trainer's batch, which lies unpadded in TransferQueue, as the padded DataProto of the other trainers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transfer_queue
from verl import DataProto
from verl.utils import tensordict_utils

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from tensordict import TensorDict
    from transfer_queue import KVBatchMeta

    from verl_compat.installed.protocols import Batch

#: The tensors that have one value for each response token.
PER_TOKEN = ("response_mask", "rm_scores", "rollout_log_probs", "old_log_probs", "ref_log_prob", "values")
# What the trainer and the agent loops keep for themselves.
_INTERNAL = ("input_ids", "position_ids", "loss_mask", "log_probs", "entropy", "routed_experts", "session_id")


class Responses:
    """One round of sampling. It is read once, since each visit to the queue takes tens of milliseconds."""

    def __init__(self, rollout: DictConfig, pad_token: int) -> None:
        """`rollout` is that section of the config."""
        self._rollout, self._pad_token = rollout, pad_token
        self._rows: dict[str, int] = {}

    def read(self, keys: KVBatchMeta, without: Collection[str] = ()) -> Batch:
        """What the workers have added since the first call may be missing."""
        if not self._rows.keys() >= set(keys.keys):
            queue = transfer_queue.get_client()
            known = queue.kv_retrieve_meta(keys.keys, keys.partition_id)
            wanted = [name for name in known.field_names if name not in (*_INTERNAL, *without)]
            stored = queue.get_data(known.select_fields(wanted))
            self._fields = [row or {} for row in _values(stored, "extra_fields")]
            self._batch = _as_batch(stored, self._fields, self._rollout, self._pad_token)
            self._rows = {key: row for row, key in enumerate(keys.keys)}
        if list(self._rows) == list(keys.keys):
            return self._batch
        return self._batch.select_idxs([self._rows[key] for key in keys.keys])

    def show(self, keys: KVBatchMeta, tensors: TensorDict, look: Callable[[Batch], None]) -> None:
        """`look` gets the batch with `tensors`, and its changes go to those and to the queue. This is the last read."""
        batch = self.read(keys, without=set(tensors.keys()))
        # The update needs the memory.
        self._rows = {}
        del self._batch
        width, narrow = batch.batch["responses"].shape[1], tensors["response_mask"].shape[1]
        for key, tensor in tensors.items():
            batch.batch[key] = torch.nn.functional.pad(tensor, (0, width - narrow))
        look(batch)
        after = {key: batch.batch[key][:, :narrow] for key in {*tensors.keys(), "advantages", "returns"}}
        if changed := {key: after[key] for key in PER_TOKEN if key in after and not after[key].equal(tensors[key])}:
            write(keys, changed)
        tensors.update(after)

    def rescore(self, keys: KVBatchMeta, score: Callable[[Batch], None]) -> None:
        """`score` changes the batch in place. This comes before any other read."""
        score(batch := self.read(keys))
        extras = {name: batch.non_tensor_batch[name].tolist() for name in batch.meta_info["reward_extra_keys"]}
        fields = [
            {**row, "reward_extra_info": {name: values[place] for name, values in extras.items()}}
            for place, row in enumerate(self._fields)
        ]
        write(keys, {"rm_scores": batch.batch["rm_scores"]}, extra_fields=fields)


def rewards(keys: KVBatchMeta, own_fields: list[str]) -> dict[str, list[Any]]:
    """The entries of the reward's dict, as columns. Those of `own_fields` are stored apart from the others."""
    stored = transfer_queue.kv_batch_get(keys.keys, keys.partition_id, ["extra_fields", *own_fields])
    extras = [(row or {}).get("reward_extra_info", {}) for row in _values(stored, "extra_fields")]
    columns = {name: [row.get(name) for row in extras] for name in _names(extras)}
    return columns | {name: _values(stored, name) for name in own_fields if name in stored}


def _as_batch(stored: TensorDict, fields: list[dict[str, Any]], rollout: DictConfig, pad_token: int) -> Batch:
    prompts, responses = stored.pop("prompts").unbind(), stored.pop("responses").unbind()
    before, after = (torch.tensor([[len(row)] for row in rows]) for rows in (prompts, responses))
    left, right = max(rollout.prompt_length, int(before.max())), max(rollout.response_length, int(after.max()))
    tensors = {key: _padded(stored.pop(key).unbind(), right) for key in PER_TOKEN if key in stored}
    tensors.update(
        prompts=_padded(prompts, left, pad_token, on_left=True), responses=_padded(responses, right, pad_token)
    )
    del prompts, responses
    places = torch.arange(-left, right)
    attention = ((places >= -before) & (places < after)).long()
    tensors.update(
        input_ids=torch.cat([tensors["prompts"], tensors["responses"]], 1),
        attention_mask=attention,
        position_ids=attention.cumsum(1).sub_(1).clamp_(min=0),
    )
    columns = {key: _values(stored, key) for key in stored.keys() - {"extra_fields"}}
    columns["__num_turns__"] = columns.pop("num_turns")
    extras = [row.get("reward_extra_info", {}) for row in fields]
    for rows in (fields, extras):
        columns.update({name: [row.get(name) for row in rows] for name in _names(rows)})
    arrays = {key: np.fromiter(values, dtype=object, count=len(fields)) for key, values in columns.items()}
    arrays.update({key: np.array(columns[key]) for key in ("__num_turns__", *_names(extras))})
    return DataProto.from_dict(tensors, arrays, {"reward_extra_keys": _names(extras)})


def write(keys: KVBatchMeta, tensors: dict[str, torch.Tensor], **columns: object) -> None:
    """`tensors` are padded, with one value for each response token."""
    lengths = [tag["response_len"] for tag in keys.tags]
    fields = {
        key: torch.nested.as_nested_tensor(
            [row[:n] for row, n in zip(tensor, lengths, strict=True)], layout=torch.jagged
        )
        for key, tensor in tensors.items()
    }
    if "response_mask" in fields:
        fields["loss_mask"] = fields["response_mask"]
    stored = tensordict_utils.get_tensordict({**fields, **columns})
    transfer_queue.kv_batch_put(keys=keys.keys, partition_id=keys.partition_id, fields=stored)


def _padded(rows: Sequence[torch.Tensor], width: int, value: int = 0, *, on_left: bool = False) -> torch.Tensor:
    tensor = rows[0].new_full((len(rows), width), value)
    for place, row in zip(tensor, rows, strict=True):
        place.narrow(0, width - len(row) if on_left else 0, len(row)).copy_(row)
    return tensor


def _values(stored: TensorDict, key: str) -> list[Any]:
    column = stored.get(key)
    if torch.is_tensor(column):
        return [row.item() if row.ndim == 0 else row for row in column.unbind()]
    return column.tolist()


def _names(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))
