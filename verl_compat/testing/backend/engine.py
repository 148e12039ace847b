"""A transformers model that is as strict as a GPU's inference engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from verl_compat.testing.backend.memory import EVERYTHING, WEIGHTS, DeviceMemory

if TYPE_CHECKING:
    from transformers import PreTrainedModel


BLOCK_SIZE = 16
MAX_BLOCKS = 1024
_PACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STORED_PACKED = ("gpt_oss",)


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
        places = _places(self.model)
        if unknown := [name for name in weights if name not in places]:
            raise KeyError(f"The model's checkpoint has no weights named {unknown}.")
        for name, weight in weights.items():
            if weight.shape != places[name].shape:
                raise ValueError(f"{name} has the shape {places[name].shape}, and came as {weight.shape}.")
            places[name].copy_(weight)

    def sample(
        self, prompt: Sequence[int], params: Mapping[str, Any], seed: int, forced: Sequence[int] = ()
    ) -> Iterator[tuple[int, float]]:
        """Tokens with their log-probs, without end."""
        self.memory.require("generate")
        cache = self.cache.read(self.model, prompt) if self.prefix_caching else None
        for pair in decode(self.model, prompt, params, seed, forced, cache):
            self.memory.require("generate")
            yield pair


def _places(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Where each weight goes. As with vLLM, experts come one by one, although transformers 5 holds them packed."""
    places = {}
    for name, tensor in model.state_dict().items():
        experts, _, packed = name.rpartition(".")
        if experts.endswith(".experts") and packed in _PACKED and model.config.model_type not in _STORED_PACKED:
            for number, expert in enumerate(tensor):
                for part, rows in zip(_PACKED[packed], expert.chunk(len(_PACKED[packed])), strict=True):
                    places[f"{experts}.{number}.{part}.weight"] = rows
        else:
            places[name] = tensor
    return places


class PrefixCache:
    def __init__(self) -> None:
        # The keys and values of the block that ends each prefix, for each layer.
        self._blocks: dict[tuple[int, ...], list[torch.Tensor]] = {}

    def clear(self) -> None:
        self._blocks.clear()

    def tensors(self) -> Iterator[torch.Tensor]:
        return (layer for block in self._blocks.values() for layer in block)

    @torch.no_grad()
    def read(self, model: PreTrainedModel, prompt: Sequence[int]) -> DynamicCache:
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


def decode(
    model: PreTrainedModel,
    prompt: Sequence[int],
    params: Mapping[str, Any],
    seed: int,
    forced: Sequence[int] = (),
    cache: DynamicCache | None = None,
) -> Iterator[tuple[int, float]]:
    """Yield tokens with their log-probs, without end. The first are `forced`, at their true log-probs."""
    generator = torch.Generator().manual_seed(seed)
    temperature = params.get("temperature", 1.0)
    filters = []
    if params.get("top_k", -1) > 0:
        filters.append(TopKLogitsWarper(params["top_k"]))
    if params.get("top_p", 1.0) < 1:
        filters.append(TopPLogitsWarper(params["top_p"]))

    script, fresh = iter(forced), list(prompt[0 if cache is None else cache.get_seq_length() :])
    while True:
        with torch.no_grad():
            output = model(torch.tensor([fresh]), past_key_values=cache, use_cache=True)
        log_probs = torch.log_softmax(output.logits[:, -1] / (temperature or 1.0), dim=-1)
        token = next(script, None)
        if token is None and temperature == 0:
            token = int(log_probs.argmax())
        elif token is None:
            allowed = log_probs
            for narrow in filters:
                allowed = narrow(None, allowed)
            token = int(torch.multinomial(allowed.softmax(-1), 1, generator=generator))
        yield token, float(log_probs[0, token])
        fresh, cache = [token], output.past_key_values
