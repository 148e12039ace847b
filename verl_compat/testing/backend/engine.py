"""A transformers model that is as unforgiving as a GPU's inference engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from verl_compat.testing.backend.memory import EVERYTHING, WEIGHTS, DeviceMemory
from verl_compat.testing.backend.prefix_cache import PrefixCache
from verl_compat.testing.backend.sampling import decode


class StrictEngine:
    def __init__(self, path: str, load_format: str, *, prefix_caching: bool = True) -> None:
        if "dummy" in load_format:
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
        else:
            self.model = AutoModelForCausalLM.from_pretrained(path)
        self.model.float().eval()
        self.memory = DeviceMemory()
        self.cache = PrefixCache()
        self.prefix_caching = prefix_caching

    def release(self, tags: Iterable[str] = EVERYTHING, *, keep_weights: bool = False) -> None:
        for tag in tags:
            if tag == WEIGHTS:
                self.memory.release(tag, self.model.parameters(), keep_on_host=keep_weights)
            else:
                self.memory.release(tag, self.cache.tensors())

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.memory.require("load weights", [WEIGHTS])
        if unknown := self.model.load_state_dict(weights, strict=False).unexpected_keys:
            raise KeyError(f"The model has no weights named {unknown}.")

    def sample(
        self, prompt: Sequence[int], params: Mapping[str, Any], seed: int, forced: Sequence[int] = ()
    ) -> Iterator[tuple[int, float]]:
        """Tokens with their log-probs, without end."""
        self.memory.require("generate")
        cache = self.cache.read(self.model, prompt) if self.prefix_caching else None
        for pair in decode(self.model, prompt, params, seed, forced, cache):
            self.memory.require("generate")
            yield pair
