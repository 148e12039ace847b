"""A transformers model that is as strict as a GPU's inference engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import AutoConfig, DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from verl_compat.testing.backend.memory import EVERYTHING, WEIGHTS, DeviceMemory

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel


BLOCK_SIZE = 16
MAX_BLOCKS = 1024
_PACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STORED_PACKED = ("gpt_oss", "qwen3_vl_moe")
#: Gives the logits of the next token, from all the tokens so far.
Predict = Callable[[Sequence[int]], torch.Tensor]


class StrictEngine:
    def __init__(self, path: str, load_format: str, *, prefix_caching: bool = True) -> None:
        config = AutoConfig.from_pretrained(path)
        sees = hasattr(config, "vision_config")
        auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        self.model = auto.from_config(config) if "dummy" in load_format else auto.from_pretrained(path)
        self.processor = transformers.AutoProcessor.from_pretrained(path) if sees else None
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
        self,
        prompt: Sequence[int],
        params: Mapping[str, Any],
        seed: int,
        forced: Sequence[int] = (),
        pictures: Sequence[Image] | None = None,
        picture_options: Mapping[str, Any] | None = None,
    ) -> Iterator[tuple[int, float]]:
        """Tokens with their log-probs, without end."""
        self.memory.require("generate")
        if self.processor is not None:
            pixels = (
                self.processor.image_processor(pictures, return_tensors="pt", **picture_options or {})
                if pictures
                else {}
            )
            predict = partial(_predict_with_pictures, self.model, pixels)
        elif pictures:
            raise ValueError("The request has pictures, and the model reads only text.")
        else:
            cache = self.cache.read(self.model, prompt) if self.prefix_caching else DynamicCache()
            predict = partial(_predict, self.model, cache)
        for pair in decode(predict, prompt, params, seed, forced):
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
            # vLLM knows a vision model's weights by transformers' names and by the checkpoint's.
            stored = name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")
            places[name] = places[stored] = tensor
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


def _predict(model: PreTrainedModel, cache: DynamicCache, tokens: Sequence[int]) -> torch.Tensor:
    return model(torch.tensor([tokens[cache.get_seq_length() :]]), past_key_values=cache, use_cache=True).logits[:, -1]


def _predict_with_pictures(
    model: PreTrainedModel, pixels: Mapping[str, torch.Tensor], tokens: Sequence[int]
) -> torch.Tensor:
    """With no cache: the model keeps the positions of one request in itself, and here requests take turns."""
    ids, model.model.rope_deltas = torch.tensor([tokens]), None
    is_picture = ids == model.config.image_token_id
    if is_picture.any() and not pixels:
        raise ValueError("The prompt has a picture's tokens, and the request has no picture.")
    return model(ids, **pixels, mm_token_type_ids=is_picture.long(), use_cache=False).logits[:, -1]


def decode(
    predict: Predict, prompt: Sequence[int], params: Mapping[str, Any], seed: int, forced: Sequence[int] = ()
) -> Iterator[tuple[int, float]]:
    """Yield tokens with their log-probs, without end. The first are `forced`, at their true log-probs."""
    generator = torch.Generator().manual_seed(seed)
    temperature = params.get("temperature", 1.0)
    filters = []
    if params.get("top_k", -1) > 0:
        filters.append(TopKLogitsWarper(params["top_k"]))
    if params.get("top_p", 1.0) < 1:
        filters.append(TopPLogitsWarper(params["top_p"]))

    script, tokens = iter(forced), list(prompt)
    while True:
        with torch.no_grad():
            logits = predict(tokens)
        for biased, bias in params.get("logit_bias", {}).items():
            logits[:, biased] += bias
        log_probs = torch.log_softmax(logits / (temperature or 1.0), dim=-1)
        token = next(script, None)
        if token is None and temperature == 0:
            token = int(log_probs.argmax())
        elif token is None:
            allowed = log_probs
            for narrow in filters:
                allowed = narrow(None, allowed)
            token = int(torch.multinomial(allowed.softmax(-1), 1, generator=generator))
        yield token, float(log_probs[0, token])
        tokens.append(token)
