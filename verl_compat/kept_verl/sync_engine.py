"""`rollout.mode=sync`: what the kept verl takes for a `vllm.LLM` in its worker is a client of the installed server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import ray
import torch.distributed

from verl_compat.installed.choices import replica_size
from verl_compat.kept_verl import installed_verl, server, settings

if TYPE_CHECKING:
    from verl.workers.config import HFModelConfig, RolloutConfig
    from vllm import RequestOutput, SamplingParams
    from vllm.lora.request import LoRARequest

#: The server chooses these. It takes the last two from the config, and gives each replica a seed of its own.
_SERVERS_OWN = ("model", "distributed_executor_backend", "compilation_config", "seed")
#: The other ranks wait while the first generates. A dead rank ends the wait by itself.
_PATIENCE = timedelta(days=1)


class SyncEngine:
    """Each rank of a replica has one, and gets the same prompts. The first starts the server and asks it."""

    def __init__(
        self, config: RolloutConfig, model_config: HFModelConfig, adapter: Any, options: Mapping[str, object]
    ) -> None:
        size = replica_size(config)
        self._server = adapter.server_handle
        self._first = adapter.replica_rank * size
        # Not over NCCL, where waiting takes the GPU that vLLM is using.
        self._group, _ = torch.distributed.new_subgroups(size, timeout=_PATIENCE, backend="gloo")
        places: list[Any] = [None] * size
        torch.distributed.all_gather_object(places, _place_here(), group=self._group)
        options = {key: value for key, value in options.items() if key not in _SERVERS_OWN}
        self._actors: list[object] = []

        def launch() -> None:
            starting = server.launch(
                ray.remote(server.InstalledServer),
                [_BusyWorker(place) for place in places],
                "hybrid",
                replica_rank=adapter.replica_rank,
                config=settings.for_installed(config, options),
                model_config=model_config,
                gpus_per_node=sum(node == places[0][0] for node, _ in places),
            )
            # In the worker's own thread, `asyncio.run` would take away the loop that verl uses.
            with ThreadPoolExecutor(1) as thread:
                self._actors, _ = thread.submit(asyncio.run, starting).result()

        self._on_first_rank(launch)

    @property
    def llm_engine(self) -> SyncEngine:
        return self

    def list_loras(self) -> set[int]:
        return self._on_first_rank(lambda: ray.get(self._server.list_loras.remote()))

    def generate(
        self,
        prompts: Sequence[object],
        sampling_params: SamplingParams | Sequence[SamplingParams],
        *,
        lora_request: LoRARequest | Sequence[LoRARequest] | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        prompts = [prompts] if isinstance(prompts, str | Mapping) else prompts
        for_each = [
            each if isinstance(each, list) else [each] * len(prompts) for each in (sampling_params, lora_request)
        ]
        requests = list(zip(map(_with_plain_ids, prompts), *for_each, strict=True))
        return self._on_first_rank(lambda: ray.get(self._server.generate_all.remote(requests)))

    def _on_first_rank(self, function: Callable[[], object]) -> Any:
        """Every rank gets the result."""
        result = [function() if torch.distributed.get_rank() == self._first else None]
        if self._group.size() > 1:
            torch.distributed.broadcast_object_list(result, self._first, self._group)
        return result[0]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"Under --keep vLLM runs in a server, so the rollout's inference_engine has no {name!r}. Use its "
            "`generate`, and the rollout's `resume`, `release` and `update_weights`."
        )


class _BusyWorker:
    """The installed replica asks each worker where it runs, and one that is building its rollout cannot answer."""

    def __init__(self, place: tuple[str, str]) -> None:
        self._place = place

    @property
    def __ray_call__(self) -> SimpleNamespace:
        return SimpleNamespace(remote=lambda _question: asyncio.sleep(0, self._place))


def _place_here() -> tuple[str, str]:
    context = ray.get_runtime_context()
    resource = installed_verl.load("verl.utils.device:get_resource_name")()
    return context.get_node_id(), context.get_accelerator_ids()[resource][0]


def _with_plain_ids(prompt: object) -> object:
    """vLLM cannot send NumPy's integers to its engine's process."""
    if isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
        return {**prompt, "prompt_token_ids": [int(token) for token in prompt["prompt_token_ids"]]}
    return prompt
