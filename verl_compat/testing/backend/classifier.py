"""A reward model behind the one HTTP route of vLLM's that verl's reward workers ask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from aiohttp import web
from transformers import AutoModelForSequenceClassification, AutoTokenizer


async def serve(path: str, asleep: Callable[[], bool]) -> str:
    """Answer on loopback for as long as the running event loop lives. Returns the address."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    model = AutoModelForSequenceClassification.from_pretrained(path).float().eval()

    async def classify(request: web.Request) -> web.Response:
        if asleep():
            raise web.HTTPConflict(text="The reward model was asked for a score while asleep.")
        tokens = tokenizer((await request.json())["input"], return_tensors="pt")
        with torch.no_grad():
            return web.json_response({"data": [{"probs": model(**tokens).logits[0].tolist()}]})

    application = web.Application()
    application.router.add_post("/classify", classify)
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return "{}:{}".format(*runner.addresses[0])


async def ask(worker: Any, data: Any) -> dict[str, float]:
    """Stands in for `RewardLoopWorker.compute_score_disrm`."""
    answer = await worker._post_request({"input": await worker._preprocess_reward_inputs(data)}, "classify")
    return {"reward_score": answer["data"][-1]["probs"][-1]}
