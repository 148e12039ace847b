"""`rollout.mode=sync`: token ids in, and their continuation out, from the inference servers."""

from __future__ import annotations

import asyncio
import time
from typing import Any
from uuid import uuid4

import torch
from verl import DataProto
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.torch_functional import get_response_mask

from verl_compat.errors import UnavailableError
from verl_compat.rollout import Rollout
from verl_compat.rollout.threads import blocking

_SAMPLING = ("temperature", "top_p", "top_k")
_OPTIONAL = ("ignore_eos", "repetition_penalty")
_GREEDY = {"temperature": 0, "top_p": 1.0, "top_k": -1}


class TokenRollout:
    def __init__(self, rollout: Rollout, older: Any) -> None:
        self.rollout = rollout
        self._section = section = rollout.config.actor_rollout_ref.rollout
        asked = older.actor_rollout_ref.rollout
        self._options = {name: asked[name] for name in _OPTIONAL if asked.get(name) is not None}
        self._options.update(max_tokens=section.response_length, logprobs=section.calculate_log_probs)
        model = omega_conf_to_dataclass(rollout.config.actor_rollout_ref.model)
        self._pad = model.tokenizer.pad_token_id
        self._ends = getattr(model.generation_config, "eos_token_id", None) or model.tokenizer.eos_token_id

    @blocking
    def generate_sequences(self, prompts: Any) -> Any:
        """The servers get the actor's weights before each batch, and give their memory back after it."""
        columns = dict(prompts.non_tensor_batch)
        if "multi_modal_data" in columns:
            raise UnavailableError("Pictures cannot be carried with rollout.mode=sync. Use verl_compat.Rollout.")
        rows = columns.pop("raw_prompt_ids", None)
        if rows is None:
            masks = prompts.batch["attention_mask"].bool()
            rows = [ids[mask] for ids, mask in zip(prompts.batch["input_ids"], masks, strict=True)]
        # The second is how verl's loop now asks for ReMax's baseline.
        sampled = columns.get("__do_sample__", [prompts.meta_info.get("do_sample", True)] * len(prompts))
        section = self._section.val_kwargs if prompts.meta_info.get("validate") else self._section
        sampling = {name: section[name] for name in _SAMPLING}
        requests = [(list(map(int, ids)), sampling if row else _GREEDY) for ids, row in zip(rows, sampled, strict=True)]
        self.rollout.sync_weights(prompts.meta_info.get("global_steps"))
        started = time.perf_counter()
        replies = asyncio.run(self._ask(requests))
        timing = {"generate_sequences": time.perf_counter() - started}
        self.rollout.sleep()
        return DataProto.from_dict(self._tensors(prompts.batch, replies), columns, {"timing": timing})

    async def _ask(self, requests: list[tuple[list[int], dict[str, Any]]]) -> list[Any]:
        generate = self.rollout.client.generate
        return await asyncio.gather(
            *(generate(uuid4().hex, prompt_ids=ids, sampling_params=self._options | how) for ids, how in requests)
        )

    def _tensors(self, prompts: Any, replies: list[Any]) -> dict[str, Any]:
        width, attention, positions = self._section.response_length, prompts["attention_mask"], prompts["position_ids"]
        responses = _filled([reply.token_ids for reply in replies], width, self._pad).to(prompts["input_ids"].dtype)
        is_token = torch.arange(width) < torch.tensor([[len(reply.token_ids)] for reply in replies])
        # With ignore_eos a reply goes on after its end, and that part was never trained on.
        is_reply = get_response_mask(responses, self._ends, attention.dtype) * is_token
        tensors = {
            "prompts": prompts["input_ids"],
            "responses": responses,
            "input_ids": torch.cat([prompts["input_ids"], responses], -1),
            "attention_mask": torch.cat([attention, is_reply], -1),
            "position_ids": torch.cat([positions, positions[..., -1:] + torch.arange(1, width + 1)], -1),
        }
        if self._section.calculate_log_probs:
            tensors["rollout_log_probs"] = _filled([reply.log_probs for reply in replies], width, -1.0).float()
        return tensors


def _filled(rows: list[list[Any]], width: int, filler: Any) -> Any:
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows])
