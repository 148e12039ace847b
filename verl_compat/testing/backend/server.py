"""The inference server: a transformers model behind the methods that verl calls on its vLLM server."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from aiohttp import web
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from verl.workers.rollout.replica import TokenOutput

from verl_compat.installed import lookup, traits
from verl_compat.testing.backend.engine import StrictEngine
from verl_compat.testing.backend.memory import EVERYTHING, KV_CACHE

if TYPE_CHECKING:
    from PIL.Image import Image
    from ray.actor import ActorHandle
    from verl.workers.config import RolloutConfig


NAME_PREFIX = "verl_compat_cpu_server_"
# As verl's vLLM server, which reads `rollout.ignore_eos` from 0.9.0.
READS_IGNORE_EOS = lookup.exists("verl.trainer.ppo.v1")


@dataclass(frozen=True)
class Controls:
    """Set at the start through `rollout.engine_kwargs.cpu`, or later with `configure`."""

    # Seconds for each token, so that an abort finds requests in flight.
    token_delay: float = 0.0
    # Accept weight updates, report their version, and keep the old weights.
    drop_updates: bool = False
    # If the prompt's last message holds a key, the response is its value.
    replies: Mapping[str, str] = field(default_factory=dict)


class CpuServer:
    def __init__(
        self, path: str, config: RolloutConfig, replica_rank: int, mode: str, waking_workers: Sequence[ActorHandle]
    ) -> None:
        self.path = path
        self.config = config
        self.replica_rank = replica_rank
        self.mode = mode
        self.waking_workers = waking_workers
        self.controls = Controls(**config.engine_kwargs.get("cpu", {}))
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.engine = StrictEngine(path, config.load_format, prefix_caching=config.enable_prefix_caching)
        self.model = self.engine.model
        self.version: int | None = None
        self.counts: Counter[str] = Counter(requests=0, aborted=0, updates=0)
        self.times_asked: Counter[tuple[int, ...]] = Counter()
        self.aborts = 0
        self.rejecting = False
        self.admitting = asyncio.Event()
        self.admitting.set()

    @property
    def asleep(self) -> bool:
        return bool(self.engine.memory.released)

    # For tests.

    def configure(self, **controls: Any) -> None:
        self.controls = replace(self.controls, **controls)

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(self.model.state_dict())

    def status(self) -> dict[str, object]:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.model.named_parameters()):
            # Some releases send bfloat16, and the same weights should have the same checksum on all.
            digest.update(tensor.detach().bfloat16().float().numpy().tobytes())
        state = {"version": self.version, "asleep": self.asleep, "hybrid": self.mode == "hybrid"}
        return {"checksum": digest.hexdigest()[:16], **state, **self.counts}

    # For the replica and the adapter.

    async def serve_classifier(self) -> str:
        return await _serve_classifier(self.path, lambda: self.asleep)

    def load_weights(self, weights: Mapping[str, torch.Tensor], version: int | None) -> None:
        self.counts["updates"] += 1
        # As with vLLM, an update that names no version leaves the last one in place.
        self.version = self.version if version is None else version
        self.engine.load_weights({} if self.controls.drop_updates else weights)

    def release(self) -> None:
        # A reward model has no trainer to bring its weights back.
        self.engine.release(keep_weights=self.mode == "colocated" or self.controls.drop_updates)

    def resume(self, tags: Sequence[str]) -> None:
        self.engine.memory.resume(tags)

    # For verl.

    async def generate(
        self,
        request_id: str,
        prompt_ids: Sequence[int],
        sampling_params: Mapping[str, Any],
        image_data: Sequence[Image] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: object,
    ) -> TokenOutput:
        if others.get("video_data") or others.get("audio_data"):
            raise NotImplementedError("cpu_cluster's server reads text and pictures, and no video or audio.")
        if self.engine.processor is not None and traits.BANS_PLACEHOLDERS:
            banned = self.engine.processor.image_token_id, self.engine.processor.video_token_id
            sampling_params = {"logit_bias": dict.fromkeys(banned, -torch.inf), **sampling_params}
        prompt = tuple(map(int, prompt_ids))
        # The nth request for a prompt always draws the same numbers, whatever the order of arrival.
        self.times_asked[prompt] += 1
        identity = (getattr(self.config, "seed", 0), self.replica_rank, prompt, self.times_asked[prompt])
        seed = sampling_params.get("seed", zlib.crc32(repr(identity).encode()))
        self.counts["requests"] += 1
        while not self.admitting.is_set():
            if self.rejecting:
                return self._response([], sampling_params, aborted=True)
            await self.admitting.wait()

        aborts, sampled = self.aborts, []
        stream = self.engine.sample(
            prompt, sampling_params, seed, self._scripted(prompt), image_data, mm_processor_kwargs
        )
        ignore_eos = sampling_params.get("ignore_eos", READS_IGNORE_EOS and self.config.ignore_eos)
        for token, log_prob in itertools.islice(stream, self._limit(prompt, sampling_params)):
            sampled.append((token, log_prob))
            if token == self.tokenizer.eos_token_id and not ignore_eos:
                break
            await asyncio.sleep(self.controls.token_delay)
            if self.aborts != aborts:
                return self._response(sampled, sampling_params, aborted=True)
        return self._response(sampled, sampling_params, aborted=False)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        if self.waking_workers:
            await asyncio.gather(*(worker.wake_up.remote() for worker in self.waking_workers))
        elif self._sleeps:
            self.resume(tags or EVERYTHING)
            self.engine.cache.clear()

    async def sleep(self) -> None:
        if self.waking_workers:
            self.engine.cache.clear()
            await asyncio.gather(*(worker.sleep.remote() for worker in self.waking_workers))
        elif self._sleeps:
            self.release()

    async def clear_kv_cache(self) -> None:
        self.engine.cache.clear()

    async def release_kv_cache(self) -> None:
        if self.config.free_cache_engine:
            self.engine.release([KV_CACHE])

    async def resume_kv_cache(self) -> None:
        if self.config.free_cache_engine:
            self.resume([KV_CACHE])
            self.engine.cache.clear()

    async def abort_all_requests(self, reject_request: bool = False, **_: object) -> None:
        self.aborts += 1
        self.rejecting = reject_request
        self.admitting.clear()

    async def resume_generation(self) -> None:
        self.admitting.set()

    async def _nothing(self, **_: object) -> None:
        """There is no device to profile."""

    start_profile = stop_profile = _nothing

    @property
    def _sleeps(self) -> bool:
        return self.mode != "standalone" and self.config.free_cache_engine

    def _limit(self, prompt: Sequence[int], params: Mapping[str, Any]) -> int:
        length = self.config.response_length
        default = min(length, self.config.prompt_length + length - len(prompt))
        return max(1, params.get("max_tokens", params.get("max_new_tokens", default)))

    def _scripted(self, prompt: Sequence[int]) -> list[int]:
        if not self.controls.replies:
            return []
        *messages, _generation_prompt = self.tokenizer.decode(prompt).split(self.tokenizer.eos_token)
        for marker, response in self.controls.replies.items():
            if messages and marker in messages[-1]:
                return [*self.tokenizer.encode(response, add_special_tokens=False), self.tokenizer.eos_token_id]
        return []

    def _response(self, sampled: list[tuple[int, float]], params: Mapping[str, Any], aborted: bool) -> TokenOutput:
        self.counts["aborted"] += aborted
        # Older releases' TokenOutput ignores the fields that it lacks.
        return TokenOutput(
            token_ids=[token for token, _ in sampled],
            log_probs=[log_prob for _, log_prob in sampled] if params.get("logprobs") else None,
            stop_reason="aborted" if aborted else "completed",
            extra_fields={"global_steps": self.version},
        )


async def _serve_classifier(path: str, asleep: Callable[[], bool]) -> str:
    """A reward model behind the one HTTP route of vLLM's that verl's reward workers ask. Returns the address.

    It answers on loopback, for as long as the running event loop lives.
    """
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
