"""Token-by-token decoding with a transformers model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper


def decode(
    model: Any,
    prompt: Sequence[int],
    params: Mapping[str, Any],
    seed: int,
    forced: Sequence[int] = (),
    cache: Any = None,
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
