"""The v1 trainer's batch, which lies unpadded in TransferQueue, as the padded DataProto of the other trainers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transfer_queue
from torch.nn.utils.rnn import pad_sequence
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

    def read(self, keys: KVBatchMeta) -> Batch:
        """What the workers have added since the first call may be missing."""
        if not self._rows.keys() >= set(keys.keys):
            stored = transfer_queue.kv_batch_get(keys=keys.keys, partition_id=keys.partition_id)
            self._fields = [row or {} for row in _values(stored, "extra_fields")]
            self._batch = _as_batch(stored, self._fields, self._rollout, self._pad_token)
            self._rows = {key: row for row, key in enumerate(keys.keys)}
        if list(self._rows) == list(keys.keys):
            return self._batch
        return self._batch.select_idxs([self._rows[key] for key in keys.keys])

    def rescore(self, keys: KVBatchMeta, score: Callable[[Batch], None]) -> None:
        """`score` changes the batch in place. This comes before any other read."""
        score(batch := self.read(keys))
        extras = {name: batch.non_tensor_batch[name].tolist() for name in batch.meta_info["reward_extra_keys"]}
        fields = [
            {**row, "reward_extra_info": {name: values[place] for name, values in extras.items()}}
            for place, row in enumerate(self._fields)
        ]
        write(keys, {"rm_scores": batch.batch["rm_scores"]}, extra_fields=fields)


def _as_batch(stored: TensorDict, fields: list[dict[str, Any]], rollout: DictConfig, pad_token: int) -> Batch:
    prompts, responses = stored.pop("prompts").unbind(), stored.pop("responses").unbind()

    def on_left(rows: Iterable[torch.Tensor], value: int = 0) -> torch.Tensor:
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
    columns = {key: _values(stored, key) for key in stored.keys() - {*_INTERNAL, "extra_fields"}}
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


def padded(rows: Iterable[torch.Tensor], width: int, value: int = 0) -> torch.Tensor:
    tensor = pad_sequence(list(rows), batch_first=True, padding_value=value)
    return torch.nn.functional.pad(tensor, (0, max(width - tensor.shape[1], 0)), value=value)


def _values(stored: TensorDict, key: str) -> list[Any]:
    column = stored.get(key)
    if torch.is_tensor(column):
        return [row.item() if row.ndim == 0 else row for row in column.unbind()]
    return column.tolist()


def _names(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))
