"""The inference server: a transformers model behind the methods that verl calls on its vLLM server."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from verl.workers.rollout.replica import TokenOutput

from verl_compat.testing.backend import classifier
from verl_compat.testing.backend.sampling import decode

NAME_PREFIX = "verl_compat_cpu_server_"


@dataclass(frozen=True)
class Controls:
    """Set at the start through `rollout.engine_kwargs.cpu`, or later with `configure`."""

    # Seconds for each token, so that an abort finds requests in flight.
    token_delay: float = 0.0
    # Accept weight updates, report their version, and keep the old weights.
    drop_updates: bool = False
    # If the prompt's last message holds a key, the reply is its value.
    replies: Mapping[str, str] = field(default_factory=dict)


class CpuServer:
    def __init__(self, path: str, config: Any, replica_rank: int, mode: str, waking_workers: Sequence[Any]) -> None:
        self.path = path
        self.config = config
        self.replica_rank = replica_rank
        self.mode = mode
        self.waking_workers = waking_workers
        self.controls = Controls(**config.engine_kwargs.get("cpu", {}))
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        # As with vLLM, a hybrid server knows nothing until the trainer's weights arrive.
        if mode == "hybrid" and "dummy" in config.load_format:
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
        else:
            self.model = AutoModelForCausalLM.from_pretrained(path)
        self.model.float().eval()
        self.version: int | None = None
        self.asleep = False
        self.counts: Counter[str] = Counter(requests=0, aborted=0, updates=0)
        self.times_asked: Counter[tuple[int, ...]] = Counter()
        self.aborts = 0
        self.rejecting = False
        self.admitting = asyncio.Event()
        self.admitting.set()

    # For tests.

    def configure(self, **controls: Any) -> None:
        self.controls = replace(self.controls, **controls)

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(self.model.state_dict())

    def status(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.model.named_parameters()):
            # Some releases send bfloat16, and the same weights should have the same checksum on all.
            digest.update(tensor.detach().bfloat16().float().numpy().tobytes())
        state = {"version": self.version, "asleep": self.asleep, "hybrid": self.mode == "hybrid"}
        return {"checksum": digest.hexdigest()[:16], **state, **self.counts}

    # For the replica and the adapter.

    async def serve_classifier(self) -> str:
        return await classifier.serve(self.path, lambda: self.asleep)

    def load_weights(self, weights: Mapping[str, torch.Tensor], version: int | None) -> None:
        self.counts["updates"] += 1
        self.version = version
        if self.controls.drop_updates:
            return
        unknown = self.model.load_state_dict(weights, strict=False).unexpected_keys
        if unknown:
            raise KeyError(f"The model has no weights named {unknown}.")

    def set_asleep(self, asleep: bool) -> None:
        self.asleep = asleep

    # For verl.

    async def generate(
        self, request_id: str, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **_: Any
    ) -> TokenOutput:
        prompt = tuple(map(int, prompt_ids))
        # The nth request for a prompt always draws the same numbers, whatever the order of arrival.
        self.times_asked[prompt] += 1
        identity = (getattr(self.config, "seed", 0), self.replica_rank, prompt, self.times_asked[prompt])
        seed = sampling_params.get("seed", zlib.crc32(repr(identity).encode()))
        self.counts["requests"] += 1
        while not self.admitting.is_set():
            if self.rejecting:
                return self._reply([], sampling_params, aborted=True)
            await self.admitting.wait()
        if self.asleep:
            raise RuntimeError("The server was asked to generate while asleep. Sync its weights first.")

        aborts, sampled = self.aborts, []
        stream = decode(self.model, prompt, sampling_params, seed, self._scripted(prompt))
        ignore_eos = sampling_params.get("ignore_eos", self.config.ignore_eos)
        for token, log_prob in itertools.islice(stream, self._limit(prompt, sampling_params)):
            sampled.append((token, log_prob))
            if token == self.tokenizer.eos_token_id and not ignore_eos:
                break
            await asyncio.sleep(self.controls.token_delay)
            if self.aborts != aborts:
                return self._reply(sampled, sampling_params, aborted=True)
        return self._reply(sampled, sampling_params, aborted=False)

    async def wake_up(self, **_: Any) -> None:
        await asyncio.gather(*(worker.wake_up.remote() for worker in self.waking_workers))
        self.asleep = False

    async def sleep(self) -> None:
        await asyncio.gather(*(worker.sleep.remote() for worker in self.waking_workers))
        self.asleep = self.mode != "standalone" and self.config.free_cache_engine

    async def abort_all_requests(self, reject_request: bool = False, **_: Any) -> None:
        self.aborts += 1
        self.rejecting = reject_request
        self.admitting.clear()

    async def resume_generation(self) -> None:
        self.admitting.set()

    async def _nothing(self, **_: Any) -> None:
        """No cache outlives a request, and there is no device to profile."""

    clear_kv_cache = release_kv_cache = resume_kv_cache = start_profile = stop_profile = _nothing

    def _limit(self, prompt: Sequence[int], params: Mapping[str, Any]) -> int:
        length = self.config.response_length
        default = min(length, self.config.prompt_length + length - len(prompt))
        return max(1, params.get("max_tokens", params.get("max_new_tokens", default)))

    def _scripted(self, prompt: Sequence[int]) -> list[int]:
        if not self.controls.replies:
            return []
        *messages, _generation_prompt = self.tokenizer.decode(prompt).split(self.tokenizer.eos_token)
        for marker, reply in self.controls.replies.items():
            if messages and marker in messages[-1]:
                return [*self.tokenizer.encode(reply, add_special_tokens=False), self.tokenizer.eos_token_id]
        return []

    def _reply(self, sampled: list[tuple[int, float]], params: Mapping[str, Any], aborted: bool) -> TokenOutput:
        self.counts["aborted"] += aborted
        # Older releases' TokenOutput ignores the fields that it lacks.
        return TokenOutput(
            token_ids=[token for token, _ in sampled],
            log_probs=[log_prob for _, log_prob in sampled] if params.get("logprobs") else None,
            stop_reason="aborted" if aborted else "completed",
            extra_fields={"global_steps": self.version},
        )
