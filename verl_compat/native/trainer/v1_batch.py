"""The v1 trainer's batch, which lies unpadded in TransferQueue, as the padded DataProto of the other trainers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import transfer_queue
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.utils import tensordict_utils

#: The tensors that have one value for each response token.
PER_TOKEN = ("response_mask", "rm_scores", "rollout_log_probs", "old_log_probs", "ref_log_prob", "values")
# What the trainer and the agent loops keep for themselves.
_INTERNAL = ("input_ids", "position_ids", "loss_mask", "log_probs", "entropy", "routed_experts", "session_id")


def read(keys: Any, rollout: Any, pad_token: int) -> Any:
    """`keys` is verl's KVBatchMeta, and `rollout` is that section of the config."""
    stored = transfer_queue.kv_batch_get(keys=keys.keys, partition_id=keys.partition_id)
    prompts, responses = stored.pop("prompts").unbind(), stored.pop("responses").unbind()

    def on_left(rows: Iterable[Any], value: int = 0) -> Any:
        return padded([row.flip(0) for row in rows], rollout.prompt_length, value).flip(1)

    width = rollout.response_length
    tensors = {key: padded(stored.pop(key).unbind(), width) for key in PER_TOKEN if key in stored}
    tensors.update(prompts=on_left(prompts, pad_token), responses=padded(responses, width, pad_token))
    attention = torch.cat([on_left(map(torch.ones_like, prompts)), padded(map(torch.ones_like, responses), width)], 1)
    tensors.update(
        input_ids=torch.cat([tensors["prompts"], tensors["responses"]], 1),
        attention_mask=attention,
        position_ids=(attention.cumsum(1) - 1).clamp(min=0),
    )
    columns = {key: _values(stored, key) for key in stored.keys() - set(_INTERNAL)}
    columns["__num_turns__"] = columns.pop("num_turns")
    fields = [row or {} for row in columns.pop("extra_fields")]
    extras = [row.get("reward_extra_info", {}) for row in fields]
    for rows in (fields, extras):
        columns.update({name: [row.get(name) for row in rows] for name in _names(rows)})
    arrays = {key: np.fromiter(values, dtype=object, count=len(keys)) for key, values in columns.items()}
    arrays.update({key: np.array(columns[key]) for key in ("__num_turns__", *_names(extras))})
    return DataProto.from_dict(tensors, arrays, {"reward_extra_keys": _names(extras)})


def write(keys: Any, tensors: dict[str, Any]) -> None:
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
    _put(keys, fields)


def write_scores(keys: Any, batch: Any) -> None:
    write(keys, {"rm_scores": batch.batch["rm_scores"]})
    stored = transfer_queue.kv_batch_get(keys=keys.keys, partition_id=keys.partition_id, select_fields=["extra_fields"])
    extras = {name: batch.non_tensor_batch[name].tolist() for name in batch.meta_info["reward_extra_keys"]}
    fields = [
        {**row, "reward_extra_info": {name: values[place] for name, values in extras.items()}}
        for place, row in enumerate(_values(stored, "extra_fields"))
    ]
    _put(keys, {"extra_fields": fields})


def padded(rows: Iterable[Any], width: int, value: int = 0) -> Any:
    tensor = pad_sequence(list(rows), batch_first=True, padding_value=value)
    return torch.nn.functional.pad(tensor, (0, max(width - tensor.shape[1], 0)), value=value)


def _put(keys: Any, fields: dict[str, Any]) -> None:
    fields = tensordict_utils.get_tensordict(fields)
    transfer_queue.kv_batch_put(keys=keys.keys, partition_id=keys.partition_id, fields=fields)


def _values(stored: Any, key: str) -> list[Any]:
    column = stored.get(key)
    if torch.is_tensor(column):
        return [row.item() if row.ndim == 0 else row for row in column.unbind()]
    return column.tolist()


def _names(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))
