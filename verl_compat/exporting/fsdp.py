"""Joins the files that FSDP's ranks have saved.

`torch.load` would read all of a file at once, would run the code that it names, and needs the version of torch that
wrote it. Here the objects in a file become plain records, and each tensor is read when it is needed.
"""

from __future__ import annotations

import itertools
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from verl_compat.checkpoints.other_torch import Record
from verl_compat.errors import ConfigError
from verl_compat.exporting.weights import Weight, Weights, joined

_SHARD = re.compile(r"model_world_size_(\d+)_rank_\d+\.pt")
#: In a zip archive, this comes before each member's name, its extra field and its bytes.
_MEMBER_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class _Local:
    """What one rank has of a DTensor."""

    piece: Weight
    shape: tuple[int, ...]
    #: For each axis of the mesh that splits the weight: the weight's dimension, and the rank's place on that axis.
    splits: tuple[tuple[int, int], ...]


def read(role: Path) -> Weights:
    """Empty if the folder has no shards."""
    sizes = {int(shard[1]) for file in role.glob("*.pt") if (shard := _SHARD.fullmatch(file.name))}
    if not sizes:
        return {}
    if len(sizes) > 1:
        raise ConfigError(
            f"{role} has the shards of several jobs, of world sizes {sorted(sizes)}. Move all but one away."
        )
    size = sizes.pop()
    files = [role / f"model_world_size_{size}_rank_{rank}.pt" for rank in range(size)]
    if missing := [file.name for file in files if not file.is_file()]:
        raise ConfigError(
            f"{role} lacks {len(missing)} of its {size} shards, such as {missing[0]}. If each node has a disk of its "
            "own, copy this folder from all of them into one."
        )
    ranks = [_state_in(file) for file in files]
    if any(rank.keys() != ranks[0].keys() for rank in ranks):
        raise ConfigError(f"The shards in {role} name different weights, so they are not of one save.")
    return {name: _whole(name, [rank[name] for rank in ranks]) for name in ranks[0]}


def _whole(name: str, parts: list[Any]) -> Weight:
    if isinstance(first := parts[0], Weight):
        # A buffer, or the model of a single rank.
        return first
    if not isinstance(first, _Local) or len(first.splits) > 1:
        raise ConfigError(f"{name} is not saved as FSDP1 or FSDP2 saves a weight, so its pieces cannot be joined.")
    # Replicas have the same place, and the last ranks may have nothing of a small weight.
    by_place = {part.splits: part.piece for part in reversed(parts) if math.prod(part.piece.shape)}
    pieces = [by_place[place] for place in sorted(by_place)] or [first.piece]
    dim = first.splits[0][0] if first.splits else None
    ends = itertools.accumulate((0 if dim is None else piece.shape[dim] for piece in pieces), initial=0)
    starts = [tuple(end if axis == dim else 0 for axis in range(len(first.shape))) for end in ends]
    return joined(name, first.shape, list(zip(starts, pieces, strict=False)))


def _state_in(file: Path) -> dict[str, object]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            with archive.open(members["data.pkl"]) as stream:
                unpickler = RecordReader(stream)
                unpickler.file, unpickler.members = file, members
                return dict(unpickler.load())
    except (zipfile.BadZipFile, pickle.UnpicklingError, KeyError):
        raise damaged(file) from None


class RecordReader(pickle.Unpickler):
    """Imports nothing. For a pickle with tensors, set the archive that has them."""

    file: Path
    members: dict[str, zipfile.ZipInfo]

    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch" and name.endswith("Storage") and name in vars(torch):
            return vars(torch)[name]._dtype
        return _STAND_INS.get(f"{module}.{name}") or type(name, (Record,), {})

    def persistent_load(self, saved: tuple[str, torch.dtype, str, str, int]) -> tuple[object, ...]:
        return self.file, self.members[f"data/{saved[2]}"], saved[1]


def _tensor(
    storage: tuple[Path, zipfile.ZipInfo, torch.dtype],
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *_: object,
) -> Weight:
    file, member, dtype = storage
    fill = partial(_fill, file, member)

    def load() -> Tensor:
        return fill(torch.empty(member.file_size // dtype.itemsize, dtype=dtype)).as_strided(shape, strides, start)

    plain = torch.empty(shape, dtype=dtype, device="meta")
    if (plain.stride(), plain.nbytes) != (strides, member.file_size):
        return Weight(tuple(shape), dtype, load)
    return Weight(tuple(shape), dtype, load, fill, (member.CRC,) if member.CRC else ())


def _of_subclass(make: Any, kind: type, arguments: tuple[object, ...], state: Any) -> object:
    if kind.__name__ != "DTensor":
        return make(*arguments)
    local, spec = state[1]["_local_tensor"], state[1]["_spec"].fields
    places = {name.lstrip("_"): value for name, value in spec["mesh"].fields.items()}["coordinate_on_dim"]
    axes = [(type(how).__name__, how, place) for how, place in zip(spec["placements"], places, strict=True)]
    if any(kind not in ("Shard", "Replicate") for kind, _, _ in axes):
        return None
    splits = tuple((how.fields["dim"], place) for kind, how, place in axes if kind == "Shard")
    return _Local(local, tuple(spec["tensor_meta"].arguments[0]), splits)


_STAND_INS = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": _of_subclass,
}


def _fill(file: Path, member: zipfile.ZipInfo, tensor: Tensor) -> Tensor:
    """`ZipFile` would read the list of members again for each tensor, or need an open file for each rank."""
    content = tensor.view(-1).view(torch.uint8).numpy().data
    with file.open("rb") as stream:
        stream.seek(member.header_offset)
        stream.seek(sum(_MEMBER_HEADER.unpack(stream.read(_MEMBER_HEADER.size))), 1)
        stream.readinto(content)
    # torch can be told to write no checksums.
    if member.CRC and zlib.crc32(content) != member.CRC:
        raise damaged(file)
    return tensor


def damaged(file: Path) -> ConfigError:
    return ConfigError(f"{file} is cut short or damaged, or is being written. Export another checkpoint.")
