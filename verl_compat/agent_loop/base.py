"""The class that users subclass."""

from __future__ import annotations

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from verl_compat.agent_loop import in_verl, media as pictures, prompts, templates
from verl_compat.agent_loop.output import AgentOutput

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from transformers import PreTrainedTokenizerBase, ProcessorMixin
    from verl.utils.dataset.rl_dataset import RLHFDataset
    from verl.workers.rollout.replica import TokenOutput


@dataclass(frozen=True)
class Response:
    token_ids: list[int]
    # None unless `sampling_params` asks for them, as it does with `rollout.calculate_log_probs=true`.
    log_probs: list[float] | None
    # verl's TokenOutput, whose other fields depend on the release.
    native: Any


class Trajectory:
    """One row's link to the servers, and what verl wants to know about its requests."""

    def __init__(self, client: Any) -> None:
        self.client = in_verl.separate_requests(client)
        # verl sends the requests of one id to one server, which has the earlier turns in its cache.
        self.request_id = uuid.uuid4().hex
        self.metrics: dict[str, float] = {"generate_sequences": 0.0}
        self.extra_fields: dict[str, object] = {}
        # The latest response, or its prompt if it is empty.
        self.tokens: Sequence[int] = ()

    async def request(self, **arguments: object) -> TokenOutput:
        start = time.perf_counter()
        output = await self.client.generate(request_id=self.request_id, **arguments)
        self.metrics["generate_sequences"] += time.perf_counter() - start
        preempted, extra_fields = in_verl.response_details(output)
        if preempted is not None:
            self.metrics["num_preempted"] = self.metrics.get("num_preempted", 0) + preempted
        # As verl's own loops do: the asynchronous trainers judge a sample's staleness by these fields.
        oldest = self.extra_fields.get("min_global_steps")
        self.extra_fields.update(extra_fields)
        if oldest is not None:
            self.extra_fields["min_global_steps"] = oldest
        return output


class AgentLoop(ABC):
    """Turns one row of the dataset into one trajectory. Each row gets an instance of its own."""

    config: DictConfig
    tokenizer: PreTrainedTokenizerBase
    # None for a text-only model.
    processor: ProcessorMixin | None
    _trajectory: Trajectory
    # verl gives it from 0.7.0.
    _dataset_class: type[RLHFDataset] | None = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "init_class"):
            raise TypeError(f"{cls.__name__}.init_class would never be called. Move its work to setup(self).")

    def setup(self) -> Any:  # noqa: B027
        """Called once before `run`, when the attributes are in place. May be `async`."""

    @abstractmethod
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentOutput:
        """`row` holds the dataset's columns: `raw_prompt`, `extra_info` and so on."""

    async def encode(
        self, row: Mapping[str, Any], tools: Sequence[Mapping[str, Any]] | None = None
    ) -> tuple[list[int], dict[str, Any]]:
        """The tokens of the row's prompt, and its `media`: its pictures, wherever the release puts them.

        Pass that on, as `self.generate(..., **media)` and `AgentOutput(..., multi_modal_data=media)`.
        """
        if not pictures.has_any(row):
            return await self.apply_chat_template(row["raw_prompt"], tools), {}
        options = {**templates.options_of(self.config), "tools": tools}
        tokens, media = await pictures.encode(row, self.processor, self._dataset_class, self.config, **options)
        prompts.is_first_encoding(self)
        # A cut would part a picture from its tokens.
        return prompts.fit(tokens, self.config.actor_rollout_ref.rollout.prompt_length, "error"), media

    async def apply_chat_template(
        self,
        messages: Iterable[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        remove_system_prompt: bool = False,
        after: Sequence[int] | None = None,
    ) -> list[int]:
        """The tokens of `messages`, up to where the model's response begins.

        With `remove_system_prompt` they continue a conversation, as a tool's result does, and begin with what the
        template puts after a response. That includes the end token, if the response was cut short. The response is
        the latest of `generate`, or the tokens `after`.

        The first call without `remove_system_prompt` gives the prompt, which is cut as `data.truncation` says.
        """
        options = {**templates.options_of(self.config), "tools": tools}
        template = self.tokenizer if self.processor is None else self.processor

        def encode() -> list[int]:
            render = templates.render_later if remove_system_prompt else templates.render
            tokens = self.tokenizer.encode(render(template, messages, **options), add_special_tokens=False)
            if not remove_system_prompt:
                return tokens
            earlier = self._trajectory.tokens if after is None else after
            return templates.after_end_token(self.tokenizer, tokens, earlier[-1] if len(earlier) else None)

        tokens, truncation = await asyncio.to_thread(encode), self.config.data.get("truncation", "error")
        # With `error` the loop may still shorten the prompt itself, so its output is checked.
        if remove_system_prompt or not prompts.is_first_encoding(self) or truncation == "error":
            return tokens
        return prompts.fit(tokens, self.config.actor_rollout_ref.rollout.prompt_length, truncation)

    async def generate(self, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **media: Any) -> Response:
        """Sample a response of at most `max_tokens`, or of the room that is left. `media` goes to verl's client."""
        pictures.check_request(prompt_ids, media, self.processor)
        rollout = self.config.actor_rollout_ref.rollout
        params = dict(sampling_params)
        asked = [params.pop(key, None) for key in ("max_tokens", "max_new_tokens")]
        room = rollout.prompt_length + rollout.response_length - len(prompt_ids)
        limit = min(bound for bound in (*asked, room, rollout.response_length) if bound is not None)
        wants_log_probs = params.get("logprobs")
        if limit < 1:
            return Response([], [] if wants_log_probs else None, None)
        params.update(in_verl.token_limit(limit))
        output = await self._trajectory.request(prompt_ids=list(prompt_ids), sampling_params=params, **media)
        self._trajectory.tokens = output.token_ids[:limit] or prompt_ids
        # verl's clients mix up None and the empty list.
        log_probs = (output.log_probs or [])[:limit] if wants_log_probs else None
        return Response(output.token_ids[:limit], log_probs, output)
