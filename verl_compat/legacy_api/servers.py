"""Starts a `Rollout` for an older trainer, which may score the responses itself or bring its own reward workers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
import torch
from verl import DataProto
from verl.utils.config import omega_conf_to_dataclass

from verl_compat.cluster import pools, shutdown
from verl_compat.errors import UnavailableError
from verl_compat.installed import source
from verl_compat.job_config.settling import checked_copy
from verl_compat.rollout import Rollout, layout, scoring, servers
from verl_compat.rollout.threads import blocking
from verl_compat.workers import Workers

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle
    from tensordict import TensorDict
    from verl.workers.rollout.replica import TokenOutput

    from verl_compat.installed.protocols import Replica

_SAMPLING = ("temperature", "top_p", "top_k")
_OPTIONAL = ("ignore_eos", "repetition_penalty")
_GREEDY = {"temperature": 0, "top_p": 1.0, "top_k": -1}


@blocking
def start(config: DictConfig, workers: Workers, scorers: list[ActorHandle] | None = None) -> Rollout:
    """As `Rollout.create`, but only `scorers` score. The servers sleep until they get their first weights."""
    config = checked_copy(config)
    layout.check_hybrid(config, workers.actor.world_size)
    pools.check_cluster(config)
    reward = scoring.Reward(streaming_workers=scorers)
    with shutdown.clean_up() as cleanup:
        parts = servers.start_servers(config, workers.actor, workers.pool, reward, cleanup)
        return Rollout(config, workers, parts, reward, cleanup.pop_all())


def for_tokens(config: DictConfig, workers: Workers) -> Rollout:
    """No agent loop will run, but verl's manager needs one worker."""
    config = checked_copy(config)
    config.actor_rollout_ref.rollout.agent.num_workers = 1
    return start(config, workers)


class Replicas(list["_Replica"]):
    """A trainer hands them to its CheckpointEngineManager, which so finds the rollout."""

    def __init__(self, rollout: Rollout) -> None:
        super().__init__(_Replica(native, rollout) for native in rollout._parts.replicas)
        self.rollout = rollout


class _Replica:
    """verl's replica is `native`. Woken by itself, it would have no weights, so all wake and sleep together."""

    def __init__(self, native: Replica, rollout: Rollout) -> None:
        self.native, self._rollout = native, rollout

    def __getattr__(self, name: str) -> Any:
        if name == "native":
            raise AttributeError(name)
        return getattr(self.native, name)

    async def wake_up(self) -> None:
        # A trainer wakes every replica, and one sync serves them all.
        syncs = source.current().scores_in_trainer and self.native is self._rollout._parts.replicas[0]
        await asyncio.to_thread(self._rollout.sync_weights if syncs else self._rollout.wake)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._rollout.sleep)


class ServerHandles(list["ActorHandle"]):
    """A trainer builds its client from them."""

    def __init__(self, rollout: Rollout) -> None:
        super().__init__(replica.server_handle for replica in rollout._parts.replicas)
        self.client = rollout.client


class TokenRollout:
    """`rollout.mode=sync` of 0.6: it continues token ids, with no agent loop."""

    def __init__(self, rollout: Rollout, older: DictConfig) -> None:
        self.rollout = rollout
        self._section = section = rollout.config.actor_rollout_ref.rollout
        asked = older.actor_rollout_ref.rollout
        self._options = {name: asked[name] for name in _OPTIONAL if asked.get(name) is not None}
        self._options.update(max_tokens=section.response_length, logprobs=section.calculate_log_probs)
        model = omega_conf_to_dataclass(rollout.config.actor_rollout_ref.model)
        self._pad = model.tokenizer.pad_token_id
        self._ends = getattr(model.generation_config, "eos_token_id", None) or model.tokenizer.eos_token_id

    @blocking
    def generate_sequences(self, prompts: DataProto) -> DataProto:
        """The servers get the actor's weights before each batch, and give their memory back after it."""
        columns = dict(prompts.non_tensor_batch)
        if "multi_modal_data" in columns:
            raise UnavailableError("Pictures have no adapter with rollout.mode=sync. Use verl_compat.Rollout.")
        rows = columns.pop("raw_prompt_ids", None)
        if rows is None:
            masks = prompts.batch["attention_mask"].bool()
            rows = [ids[mask] for ids, mask in zip(prompts.batch["input_ids"], masks, strict=True)]
        # The second is how verl's loop now asks for ReMax's baseline.
        sampled = columns.get("__do_sample__", [prompts.meta_info.get("do_sample", True)] * len(prompts))
        section = self._section.val_kwargs if prompts.meta_info.get("validate") else self._section
        sampling = {name: section[name] for name in _SAMPLING}
        tokens = (ids.tolist() if hasattr(ids, "tolist") else list(map(int, ids)) for ids in rows)
        requests = [(ids, sampling if row else _GREEDY) for ids, row in zip(tokens, sampled, strict=True)]
        self.rollout.sync_weights(prompts.meta_info.get("global_steps"))
        started = time.perf_counter()
        outputs = asyncio.run(self._ask(requests))
        timing = {"generate_sequences": time.perf_counter() - started}
        self.rollout.sleep()
        return DataProto.from_dict(self._tensors(prompts.batch, outputs), columns, {"timing": timing})

    async def _ask(self, requests: Sequence[tuple[list[int], Mapping[str, object]]]) -> list[TokenOutput]:
        generate = self.rollout.client.generate
        return await asyncio.gather(
            *(generate(uuid4().hex, prompt_ids=ids, sampling_params={**self._options, **how}) for ids, how in requests)
        )

    def _tensors(self, prompts: TensorDict, outputs: list[TokenOutput]) -> dict[str, torch.Tensor]:
        width, attention, positions = self._section.response_length, prompts["attention_mask"], prompts["position_ids"]
        responses = _filled([output.token_ids for output in outputs], width, self._pad, np.int64).to(
            prompts["input_ids"].dtype
        )
        # With ignore_eos a response goes on after its end, and that part was never trained on.
        is_end = np.isin(responses.numpy(), self._ends, kind="sort")
        ends = np.where(is_end.any(1), is_end.argmax(1) + 1, width)
        lengths = torch.from_numpy(np.minimum(ends, [len(output.token_ids) for output in outputs]))
        is_response = torch.arange(width) < lengths[:, None]
        tensors = {
            "prompts": prompts["input_ids"],
            "responses": responses,
            "input_ids": torch.cat([prompts["input_ids"], responses], -1),
            "attention_mask": torch.cat([attention, is_response.to(attention.dtype)], -1),
            "position_ids": torch.cat([positions, positions[..., -1:] + torch.arange(1, width + 1)], -1),
        }
        if self._section.calculate_log_probs:
            tensors["rollout_log_probs"] = _filled([output.log_probs for output in outputs], width, -1.0, np.float32)
        return tensors


def _filled(rows: list[list[float]], width: int, filler: float, kind: type[np.number]) -> torch.Tensor:
    filled = np.full((len(rows), width), filler, kind)
    for place, row in zip(filled, rows, strict=True):
        place[: len(row)] = np.fromiter(row, kind, len(row))
    return torch.from_numpy(filled)
