"""Reads PEFT's names for the weights of a model with LoRA, and merges the adapter into them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from verl_compat.checkpoints.saved_models import Settings
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]

#: In a role's folder: PEFT's whole config, as the workers had it.
CONFIG_FILE = "peft_config.json"
PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A((?:\.default)?(?:\.weight)?)")
_OWN_COPY = ".modules_to_save.default."


@dataclass(frozen=True)
class Update:
    """What the adapter adds to one weight. The strings are names of weights."""

    #: The module, or for a bare parameter that parameter, as the patterns in PEFT's config see it.
    target: str
    weight: str
    down: str
    up: str
    rank: int
    is_transposed: bool
    is_parameter: bool
    #: DoRA's.
    magnitude: str | None


@dataclass
class Merge:
    """How one weight of the plain model is made."""

    base: str
    updates: list[Update] = field(default_factory=list)

    def apply(self, read: Callable[[str], Tensor], config: Settings) -> Tensor:
        """A weight with an update comes in float32, since bfloat16 would round much of the update away."""
        weight = read(self.base)
        for update in self.updates:
            down, up = read(update.down).float(), read(update.up).float()
            if weight.dim() == 3:
                down, up = down.unflatten(0, (len(weight), -1)), up.unflatten(1, (-1, len(weight))).permute(2, 0, 1)
            change = (up @ down).mul_(_scale(update, config))
            if update.is_transposed or (config.get("fan_in_fan_out") and not update.is_parameter):
                change = change.mT
            weight = change.add_(weight).contiguous()
            if update.magnitude:
                weight *= read(update.magnitude).reshape(-1, 1) / weight.norm(dim=1, keepdim=True)
        return weight


def is_adapter(name: str) -> bool:
    return bool(re.search(r"\.lora_|\.default(\.|$)", name))


def plain_name(name: str) -> str:
    return re.sub(r"\.(base_layer|modules_to_save\.default)(?=\.)", "", name.removeprefix(PREFIX))


def merges(shapes: Shapes, config: Settings) -> dict[str, Merge]:
    """For each weight of the plain model. Refuses an adapter of which any part would be left out."""
    if config.get("alora_invocation_tokens"):
        raise ConfigError("Cannot merge an adapter that acts only after its alora_invocation_tokens.")
    bases = [name for name in shapes if not is_adapter(name) and ".original_module." not in name]
    found = {plain_name(name): Merge(name) for name in (*bases, *(name for name in shapes if _OWN_COPY in name))}
    left = {name for name in shapes if is_adapter(name) and _OWN_COPY not in name}
    for update in _updates(shapes, {name: shapes[merge.base] for name, merge in found.items()}):
        found[update.weight].updates.append(update)
        left -= {update.down, update.up, update.magnitude}
    if left:
        raise ConfigError(
            f"Cannot merge {min(left)}: it is no plain LoRA or DoRA factor of one of the model's weights."
        )
    return found


def _updates(shapes: Shapes, plain: Shapes) -> Iterable[Update]:
    by_module: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in plain.items():
        by_module[name.rpartition(".")[0]][name] = shape
    factors: dict[str, list[tuple[str, str, bool]]] = defaultdict(list)
    for match in filter(None, map(_FACTOR.fullmatch, shapes)):
        layer, embedding, end = match.groups("")
        if (up := f"{layer}.lora_{embedding}B{end}") in shapes and len(shapes[up]) == 2:
            factors[plain_name(f"{layer}.")[:-1]].append((match[0], up, bool(embedding)))
    for module, pairs in factors.items():
        if f"{module}.weight" in plain:
            for down, up, is_embedding in pairs:
                if sorted(plain[f"{module}.weight"]) == sorted((shapes[up][0], shapes[down][1])):
                    dora = down.replace(".lora_A", ".lora_magnitude_vector")
                    magnitude = dora if dora in shapes and not is_embedding else None
                    yield Update(module, f"{module}.weight", down, up, shapes[down][0], is_embedding, False, magnitude)
        else:
            yield from _of_packed_experts(by_module[module], [pair[:2] for pair in pairs], shapes)


def _of_packed_experts(weights: Shapes, pairs: list[tuple[str, str]], shapes: Shapes) -> list[Update]:
    """PEFT's names do not say which weight a pair belongs to, or which way round. Only the shapes do."""
    readings = []
    for is_transposed in (False, True):
        updates = []
        for down, up in pairs:
            sides = (shapes[up][0], shapes[down][1])[:: -1 if is_transposed else 1]
            if len(fitting := [name for name, shape in weights.items() if shape[1:] == sides]) == 1:
                rank = shapes[down][0] // weights[name := fitting[0]][0]
                updates.append(Update(name, name, down, up, rank, is_transposed, True, None))
        readings += [updates] if len(updates) == len(pairs) else []
    return readings[0] if len(readings) == 1 else []


def _scale(update: Update, config: Settings) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    fitting = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", update.target))
    return next(fitting, config["lora_alpha"]) / (math.sqrt(update.rank) if config.get("use_rslora") else update.rank)
