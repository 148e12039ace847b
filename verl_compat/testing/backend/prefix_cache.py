"""A prefix cache like vLLM's: it knows tokens and not weights, so it goes stale unless somebody empties it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache

BLOCK_SIZE = 16
MAX_BLOCKS = 1024


class PrefixCache:
    def __init__(self) -> None:
        # The keys and values of the block that ends each prefix, for each layer.
        self._blocks: dict[tuple[int, ...], list[torch.Tensor]] = {}

    def clear(self) -> None:
        self._blocks.clear()

    def tensors(self) -> Iterator[torch.Tensor]:
        return (layer for block in self._blocks.values() for layer in block)

    @torch.no_grad()
    def read(self, model: Any, prompt: Sequence[int]) -> Any:
        """The model's cache for the prompt's whole blocks, short of its last token."""
        cache = DynamicCache()
        for end in range(BLOCK_SIZE, len(prompt), BLOCK_SIZE):
            prefix = tuple(prompt[:end])
            if prefix in self._blocks:
                for index, (keys, values) in enumerate(self._blocks[prefix]):
                    cache.update(keys, values, index)
                continue
            # Block by block, so that the numbers do not depend on what was cached.
            model(torch.tensor([prefix[-BLOCK_SIZE:]]), past_key_values=cache, use_cache=True)
            if len(self._blocks) < MAX_BLOCKS:
                self._blocks[prefix] = [torch.stack([part[:, :, -BLOCK_SIZE:] for part in pair[:2]]) for pair in cache]
        return cache
