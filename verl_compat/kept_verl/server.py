"""The installed verl starts each vLLM engine. The kept verl's server class, or the project's, takes the requests.

So a request means what it meant, and what a fork or a subclass does to it still happens.
"""

from __future__ import annotations

import asyncio
import inspect
import uuid
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import ray

from verl_compat.installed import traits
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original
from verl_compat.kept_verl import installed_verl, settings
from verl_compat.kept_verl.handle import Handle

if TYPE_CHECKING:
    from ray.actor import ActorClass, ActorHandle
    from verl.workers.config import HFModelConfig
    from vllm import RequestOutput, SamplingParams
    from vllm.lora.request import LoRARequest

MODULE = "verl.workers.rollout.vllm_rollout.vllm_async_server"
_theirs = installed_verl.load(MODULE)
_Server: Any = _theirs.vLLMHttpServer


class InstalledServer(_Server):
    """In sync mode it is the actor itself."""

    def _init_model_config(self, model_config: HFModelConfig) -> HFModelConfig:
        # The kept verl's own object, which has this key from 0.7.0.
        vars(model_config).setdefault("lora", {})
        return model_config

    def _validate_configs(self) -> None:
        """The kept verl has chosen the lengths, by its own rules."""

    def _get_worker_extension_cls(self) -> str:
        return installed_verl.second_name(super()._get_worker_extension_cls())

    async def call_installed(self, method: str, /, *args: object, **options: object) -> object:
        result = getattr(self, method)(*args, **options)
        return await result if inspect.isawaitable(result) else result

    async def list_loras(self) -> set[int]:
        return await self.engine.list_loras()

    async def generate_all(
        self, requests: Sequence[tuple[object, SamplingParams, LoRARequest | None]]
    ) -> list[RequestOutput]:
        """What `vllm.LLM.generate` returns."""
        from vllm.sampling_params import RequestOutputKind

        async def generate(prompt: object, params: SamplingParams, lora: LoRARequest | None) -> RequestOutput:
            params = params.clone()
            params.output_kind = RequestOutputKind.FINAL_ONLY
            # An object for each token would take longer to send than to sample.
            params.flat_logprobs = True
            stream = self.engine.generate(prompt, params, uuid.uuid4().hex, lora_request=lora)
            return [output async for output in stream][-1]

        return await asyncio.gather(*(generate(*request) for request in requests))


class _InnerServer(InstalledServer):
    """It starts by way of the kept server's methods, which a project may extend."""

    kept: Any

    async def launch_server(self, **addresses: object) -> None:
        self.addresses = addresses
        names = inspect.signature(self.kept.older_launch).parameters
        await self.kept.launch_server(**{name: value for name, value in addresses.items() if name in names})

    async def run_server(self, args: Namespace) -> None:
        await self.kept.run_server(args)
        self.engine, self._server_port = self.kept.engine, self.kept._server_port

    async def set_global_steps(self, global_steps: int) -> None:
        self.kept.global_steps = global_steps


class _AboveProject:
    """The first base of the actor's class. The installed replica builds it, with the installed server's arguments."""

    def __init__(self, **given: Any) -> None:
        from verl.workers.rollout.replica import RolloutMode

        older = {**given, "rollout_mode": RolloutMode(given["rollout_mode"].value)}
        if not traits.PUSHES_WEIGHTS:
            del older["cuda_visible_devices"]
        super().__init__(**older)
        kept: Any = self
        own = {"config": settings.for_installed(kept.config), "model_config": kept.model_config}
        self.installed = _InnerServer(**given | own)
        self.installed.kept = self
        for name in kept.own_hooks:
            setattr(self.installed, name, getattr(self, name))

    async def call_installed(self, method: str, /, *args: object, **options: object) -> object:
        return await self.installed.call_installed(method, *args, **options)


class _BelowProject:
    """Between the project's subclass and the kept verl's class, in place of what needs the older vLLM."""

    installed: _InnerServer

    async def launch_server(self, *_: object, **__: object) -> None:
        await InstalledServer.launch_server(self.installed, **self.installed.addresses)

    async def run_server(self, args: Namespace) -> None:
        inner = self.installed
        await InstalledServer.run_server(inner, args)
        self.engine, self._server_port, self._server_task = inner.engine, inner._server_port, inner._server_task
        if inner.lora_as_adapter:
            _sample_with_adapter.on(self.engine)

    async def generate(self, *args: object, **options: object) -> object:
        # The newer vLLM takes an empty list for pictures, and refuses it for a text model.
        options |= {key: options[key] or None for key in ("image_data", "video_data") if key in options}
        return await super().generate(*args, **options)  # type: ignore[misc]

    async def sleep(self) -> None:
        # Up to 0.7.0 the kept server tells the workers, and they come back to the installed one.
        await (self.installed.sleep() if traits.PUSHES_WEIGHTS else super().sleep())  # type: ignore[misc]


@patch("vllm.v1.engine.async_llm:AsyncLLM.generate", when=~traits.VLLM_SERVES_ADAPTERS)
def _sample_with_adapter(generate: Original, *args: object, **options: object) -> object:
    """The server of a kept verl 0.6.0 never asks for the LoRA adapter, and would sample from the base model."""
    lora = _theirs.LoRARequest(_theirs.VLLM_LORA_NAME, _theirs.VLLM_LORA_INT_ID, _theirs.VLLM_LORA_PATH)
    return generate(*args, **{"lora_request": lora, **options})


def _actor_class(given: ActorClass) -> ActorClass:
    own = given.__ray_actor_class__
    base = next(each for each in reversed(own.__mro__) if "launch_server" in vars(each))
    # From 0.8.0 a subclass changes the engine's start through private methods, which the installed server has too.
    shared = [name for name in vars(base).keys() & vars(_Server).keys() if name[0] == "_" != name[1]]
    hooks = [name for name in shared if getattr(own, name) is not getattr(base, name)]
    below = type(base.__name__, (_BelowProject, base), {"older_launch": base.launch_server, "own_hooks": hooks})
    joined = type(own.__name__, (_AboveProject, *([] if own is base else [own]), below), {})
    return ray.remote(**given._default_options)(joined) if given._default_options else ray.remote(joined)


async def launch(
    actor_class: ActorClass, workers: Sequence[object], mode: str, **arguments: object
) -> tuple[list[ActorHandle], str]:
    """One replica's servers, and its address. `arguments` are those of the installed `vLLMReplica`."""

    def start(options: dict[str, object], **given: object) -> Handle:
        actors.append(actor := actor_class.options(**options).remote(**given))
        return Handle(lambda: actor)

    actors: list[ActorHandle] = []
    replica = _theirs.vLLMReplica(**arguments)
    replica.server_class = SimpleNamespace(options=lambda **options: SimpleNamespace(remote=partial(start, options)))
    replica.workers, replica.rollout_mode = workers, _theirs.RolloutMode(mode)
    await replica.launch_servers()
    return actors, replica.server_address


async def launch_for(replica: Any) -> None:
    """In place of `launch_servers` of the kept verl's replica."""
    # verl 0.6.0 has no `server_class`, so there a project assigns to the module's name.
    given = getattr(replica, "server_class", None) or import_module(MODULE).vLLMHttpServer
    names = inspect.signature(_theirs.vLLMReplica).parameters
    arguments = {name: getattr(replica, name) for name in names if hasattr(replica, name)}
    arguments["name_suffix"] = arguments.get("name_suffix", "").removeprefix("_")
    mode = replica.rollout_mode.value
    replica.servers, replica._server_address = await launch(_actor_class(given), replica.workers, mode, **arguments)
    replica._server_handle = replica.servers[0]
