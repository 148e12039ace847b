"""Weights that stay on the disk until they are needed, and their way into safetensors files."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from verl_compat.checkpoints.saved_models import Settings
from verl_compat.errors import ConfigError

_INDEX = "model.safetensors.index.json"
#: One file is in memory at a time. It takes a quarter of the model, within these bounds.
_FILE_BYTES = 128 << 20, 4 << 30


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    #: Reads it straight into a contiguous tensor, where the file allows that.
    fill: Callable[[Tensor], object] | None = None
    #: Those of its pieces, where the files have them.
    checksums: tuple[int, ...] = ()


Weights = dict[str, Weight]
#: Where a piece begins in the whole weight, and the piece.
Piece = tuple[tuple[int, ...], Weight]


def joined(name: str, shape: tuple[int, ...], pieces: Sequence[Piece]) -> Weight:
    if sum(math.prod(piece.shape) for _, piece in pieces) != math.prod(shape):
        raise ConfigError(f"The saved pieces of {name} do not make up its shape, {shape}.")
    dtype = pieces[0][1].dtype

    def load() -> Tensor:
        whole = torch.empty(shape, dtype=dtype)
        for starts, piece in pieces:
            place = tuple(slice(start, start + size) for start, size in zip(starts, piece.shape, strict=True))
            if piece.fill and piece.dtype == dtype and whole[place].is_contiguous():
                piece.fill(whole[place])
            else:
                whole[place] = piece.load()
        return whole

    checksums = tuple(each for _, piece in pieces for each in piece.checksums)
    if len(pieces) == 1:
        return pieces[0][1]
    return Weight(shape, dtype, load, checksums=checksums if len(checksums) == len(pieces) else ())


def cut(weight: Weight, how: Callable[[Tensor], Tensor]) -> Weight:
    return Weight(tuple(how(torch.empty(weight.shape, device="meta")).shape), weight.dtype, lambda: how(weight.load()))


def in_memory(tensors: dict[str, Tensor]) -> Weights:
    return {name: Weight((*tensor.shape,), tensor.dtype, tensor.clone) for name, tensor in tensors.items()}


def in_safetensors(folder: Path, stem: str = "model") -> Weights:
    """Empty if the folder has none. A missing file shows in the check of the result."""
    if (index := folder / f"{stem}.safetensors.index.json").is_file():
        files = [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    else:
        files = sorted(folder.glob(f"{stem}*.safetensors"))
    weights: Weights = {}
    for file in files:
        try:
            with safe_open(file, "pt") as stored:
                # The file is mapped, so this reads no values.
                tensors = {name: stored.get_tensor(name) for name in list(stored.keys())}
        except (SafetensorError, FileNotFoundError) as error:
            raise ConfigError(f"{file} is missing, cut short or damaged: {error}") from None
        weights |= {name: Weight((*t.shape,), t.dtype, partial(_read, file, name)) for name, t in tensors.items()}
    return weights


def _read(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as stored:
        return stored.get_tensor(name)


def write_model(folder: Path, tensors: Iterable[tuple[str, Tensor]], expected_bytes: int) -> None:
    limit = min(max(expected_bytes // 4, _FILE_BYTES[0]), _FILE_BYTES[1])
    parts: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = in_file = 0

    def flush() -> None:
        write_file(folder / f"{len(parts)}.part", held)
        parts.append(list(held))
        held.clear()

    for name, tensor in tensors:
        held[name], total, in_file = tensor, total + tensor.nbytes, in_file + tensor.nbytes
        del tensor
        if in_file >= limit:
            flush()
            in_file = 0
    if held:
        flush()
    places: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"model-{number + 1:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else "model.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(parts) > 1:
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def write_file(file: Path, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        has_bounds = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()
        if has_bounds and not all(map(math.isfinite, tensor.aminmax())):
            raise ConfigError(
                f"{name} has NaN or infinity as {tensor.dtype}. If training diverged, export an earlier checkpoint. "
                "If the values are too large for float16, choose bfloat16."
            )
    # safetensors lets only the owner read its files, whatever the umask.
    (model := file.with_suffix(".mode")).touch()
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(model, file)
    model.unlink()


def read_json(file: Path) -> Settings:
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {file}: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"Cannot read {file}: it holds no JSON object.")
    return settings


def write_json(file: Path, settings: Settings) -> None:
    file.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
