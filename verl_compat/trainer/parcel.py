"""Takes datasets to another process as data, in a form that Ray's object store shares without a copy."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import shipping
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from datasets import Dataset
    from pyarrow import Table

    from verl_compat.installed.protocols import Original

# To read one row, its whole block is unpickled.
_BLOCK_BYTES = 16_384
_arrived: ContextVar[list[Table]] = ContextVar("tables")


class Parcel:
    """As `shipping.pickled`. The rows of each Hugging Face dataset, at any depth, lie beside the bytes."""

    def __init__(self, value: object, *held: object) -> None:
        self._tables: list[Table] = []
        with _set_rows_aside.apply(self._tables):
            self._pickled = shipping.pickled(value, *held)

    def open(self) -> Any:
        token = _arrived.set(self._tables)
        try:
            return pickle.loads(self._pickled)
        finally:
            _arrived.reset(token)


@patch("datasets:Dataset.__reduce_ex__")
def _set_rows_aside(tables: list[Table], reduce: Original, protocol: int) -> tuple[object, ...]:
    """A memory-mapped dataset is pickled as the names of its files, which another node does not have."""
    import numpy as np
    import pyarrow as pa

    kind, state = type(reduce.__self__), dict(vars(reduce.__self__))  # type: ignore[attr-defined]
    table, indices = state.pop("_data").table, state.pop("_indices")
    if indices is not None:
        # `select` and `filter` keep every row, and only list those that count.
        used, places = np.unique(indices.column(0).to_numpy(), return_inverse=True)
        if len(used) < len(table) / 2:
            table = table.filter(np.isin(np.arange(len(table)), used))
            indices = pa.table({"indices": places.astype(np.uint64)})
        else:
            indices = indices.table
    tables += [table, indices]
    return _with_rows, (kind, len(tables) - 2), state


def _with_rows(kind: type[Dataset], place: int) -> Dataset:
    from datasets.table import InMemoryTable

    table, indices = _arrived.get()[place : place + 2]
    dataset = object.__new__(kind)
    dataset._data, dataset._indices = InMemoryTable(table), None if indices is None else InMemoryTable(indices)
    return dataset


class PackedList:
    """A list's rows, pickled in small blocks. As Python objects they take several times the memory.

    Arrow's own types would change them: a missing key would become None, and 1 beside 1.5 would become 1.0.
    """

    #: Its rows are made already, so all can be checked before the job.
    is_stored = True

    def __init__(self, rows: Sequence[object]) -> None:
        import pyarrow as pa
        from datasets import Dataset

        sample = list(rows[:: max(len(rows) // 16, 1)])
        self._length, self._step = len(rows), max(_BLOCK_BYTES * len(sample) // len(shipping.pickled(sample)), 1)
        blocks = [shipping.pickled(rows[start : start + self._step]) for start in range(0, len(rows), self._step)]
        # With no fingerprint, it would hash the rows.
        self._blocks = Dataset(pa.table({"rows": pa.array(blocks, pa.large_binary())}), fingerprint="rows")

    def __len__(self) -> int:
        return self._length

    def rows(self, numbers: list[int]) -> list[Any]:
        blocks = {place: self._block(place) for place in {number // self._step for number in numbers}}
        return [blocks[number // self._step][number % self._step] for number in numbers]

    def __iter__(self) -> Iterator[Any]:
        return (row for place in range(len(self._blocks)) for row in self._block(place))

    def _block(self, place: int) -> Sequence[Any]:
        return pickle.loads(self._blocks.data.column(0)[place].as_buffer())
