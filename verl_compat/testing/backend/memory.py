"""The rules of a GPU engine's sleep, which every inference engine of the test backend obeys."""

from __future__ import annotations

from collections.abc import Iterable

import torch

WEIGHTS, KV_CACHE = "weights", "kv_cache"
EVERYTHING = (WEIGHTS, KV_CACHE)


class DeviceMemory:
    """Memory that is given up in sleep. On a GPU each misuse here is a crash, or wrong numbers in silence."""

    def __init__(self) -> None:
        self.released: set[str] = set()
        self._on_host: list[tuple[torch.Tensor, torch.Tensor]] = []

    def release(self, tag: str, tensors: Iterable[torch.Tensor] = (), *, keep_on_host: bool = False) -> None:
        if tag in self.released:
            raise RuntimeError(f"The engine was asked to release its {tag} while it is already asleep.")
        self.released.add(tag)
        for tensor in tensors:
            if keep_on_host:
                self._on_host.append((tensor.data, tensor.data.clone()))
            with torch.inference_mode():
                tensor.data.zero_()

    def resume(self, tags: Iterable[str] | None = None) -> None:
        for tag in tags or EVERYTHING:
            if tag not in self.released:
                raise RuntimeError(f"The engine was asked to resume its {tag} while it is already awake.")
            self.released.remove(tag)
            while tag == WEIGHTS and self._on_host:
                tensor, copy = self._on_host.pop()
                with torch.inference_mode():
                    tensor.copy_(copy)

    def require(self, action: str, tags: Iterable[str] = EVERYTHING) -> None:
        if missing := sorted(self.released.intersection(tags)):
            raise RuntimeError(f"The engine was asked to {action} while asleep, without its {' and '.join(missing)}.")
