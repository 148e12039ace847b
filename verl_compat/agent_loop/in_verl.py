"""What differs between the releases' agent loops, their clients and their outputs."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Iterable
from functools import partial
from typing import Any

from verl_compat.cluster import shipping
from verl_compat.errors import UnavailableError
from verl_compat.installed import traits
from verl_compat.installed.detection import detect

#: The column that tells agent loops, from verl 0.8.0, whether to sample a row or to decode it greedily.
SAMPLE_COLUMN = "__do_sample__"
_GREEDY = {"temperature": 0, "top_p": 1.0, "top_k": -1}


def register_if_loaded(name: str, entry: dict[str, str]) -> None:
    if "verl" in sys.modules:
        from verl.experimental.agent_loop.agent_loop import _agent_loop_registry

        _agent_loop_registry[name] = entry


def token_limit(limit: int) -> dict[str, int]:
    """As sampling parameters. The servers of 0.6 choose the limit themselves, and fail if given one."""
    return {"max_tokens": limit} if traits.SEPARATE_REQUESTS else {}


def response_details(output: Any) -> tuple[int | None, dict[str, Any]]:
    """How often the request was preempted, and its extra fields, where the release reports them."""
    return getattr(output, "num_preempted", None), getattr(output, "extra_fields", {})


def build_output(values: dict[str, Any]) -> Any:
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


def allow_greedy_rows(agent_loop_workers: Iterable[Any]) -> None:
    if not traits.GREEDY_ROWS:
        shipping.in_each(agent_loop_workers, _read_sample_column)


def separate_requests(client: Any) -> Any:
    """On 0.6 the id that keeps a conversation on one server is also the engine's id of each request."""
    if not traits.SEPARATE_REQUESTS and hasattr(client, "request_id_to_server"):
        client.generate = partial(_generate_under_new_id, client)
    return client


def _read_sample_column(worker: Any) -> None:
    run = worker._run_agent_loop

    async def run_agent_loop(sampling_params: dict[str, Any], *args: Any, **row: Any) -> Any:
        greedy = {} if row.pop(SAMPLE_COLUMN, True) else _GREEDY
        return await run({**sampling_params, **greedy}, *args, **row)

    worker._run_agent_loop = run_agent_loop


async def _generate_under_new_id(client: Any, request_id: str, **arguments: Any) -> Any:
    new_id = uuid.uuid4().hex
    client.request_id_to_server[new_id] = client._choose_server(request_id)
    try:
        return await type(client).generate(client, new_id, **arguments)
    finally:
        client.request_id_to_server.pop(new_id, None)
