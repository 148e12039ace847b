"""What differs between the releases' agent loops, their clients and their outputs."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from verl_compat.cluster import shipping
from verl_compat.errors import UnavailableError
from verl_compat.installed import traits
from verl_compat.installed.detection import detect
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, AsyncLLMServerManager

    from verl_compat.installed.protocols import Original

#: The column that tells agent loops, from verl 0.8.0, whether to sample a row or to decode it greedily.
SAMPLE_COLUMN = "__do_sample__"
_GREEDY = {"temperature": 0, "top_p": 1.0, "top_k": -1}


def register_if_loaded(name: str, entry: dict[str, str]) -> None:
    if "verl" in sys.modules:
        from verl.experimental.agent_loop.agent_loop import _agent_loop_registry

        _agent_loop_registry[name] = entry


def token_limit(limit: int) -> dict[str, int]:
    """As sampling parameters. The servers of 0.6 choose the limit themselves, and fail if given one."""
    return {"max_tokens": limit} if traits.REQUESTS_TAKE_LIMIT else {}


def response_details(output: object) -> tuple[int | None, dict[str, object]]:
    """How often the request was preempted, and its extra fields, where the release reports them."""
    return getattr(output, "num_preempted", None), getattr(output, "extra_fields", {})


def build_output(values: dict[str, Any]) -> AgentLoopOutput:
    """verl's AgentLoopOutput, from the fields of the newest release's."""
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

    media = values["multi_modal_data"]
    if "images" in media and not traits.IMAGES_KEY:
        media["image"] = media.pop("images")
    for name in sorted(values.keys() - AgentLoopOutput.model_fields.keys()):
        if len(values.pop(name)):
            raise UnavailableError(
                f"verl {detect().version} does not read AgentOutput.{name}, and would train without it. "
                "Leave that field unset, or move to a release that has it."
            )
    return AgentLoopOutput(**values)


def allow_greedy_rows(agent_loop_workers: Iterable[ActorHandle]) -> None:
    if _read_sample_column.when:
        shipping.run_in(agent_loop_workers, _allow_in_worker)


def separate_requests(client: Any) -> Any:
    """The client may be sent to another process, and may come here once for each row."""
    if _use_new_request_id.when and hasattr(client, "request_id_to_server"):
        client.generate = _use_new_request_id.around(partial(type(client).generate, client), client)
    return client


def _allow_in_worker(worker: object) -> None:
    _read_sample_column.on(worker)


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._run_agent_loop", when=~traits.GREEDY_ROWS)
async def _read_sample_column(
    run: Original, /, sampling_params: dict[str, object], *args: object, **row: object
) -> object:
    """Agent loops cannot decode some rows greedily, which ReMax needs."""
    greedy = {} if row.pop(SAMPLE_COLUMN, True) else _GREEDY
    return await run({**sampling_params, **greedy}, *args, **row)


@patch("verl.experimental.agent_loop.agent_loop:AsyncLLMServerManager.generate", when=~traits.SEPARATE_REQUESTS)
async def _use_new_request_id(
    client: AsyncLLMServerManager, generate: Original, request_id: str, **arguments: object
) -> object:
    """The id that keeps a conversation on one server would also be the engine's id of each of its requests."""
    new_id = uuid.uuid4().hex
    client.request_id_to_server[new_id] = client._choose_server(request_id)
    try:
        return await generate(new_id, **arguments)
    finally:
        client.request_id_to_server.pop(new_id, None)
