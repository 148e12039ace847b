"""The kept verl's rollout classes, with the installed verl's weight sync. All of this runs in a training worker."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import ray

from verl_compat.errors import UnavailableError
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original
from verl_compat.kept_verl import installed_verl, settings
from verl_compat.kept_verl.handle import Handle

if TYPE_CHECKING:
    from torch import Tensor
    from verl.workers.config import HFModelConfig, RolloutConfig

    Weights = Iterable[tuple[str, Tensor]] | AsyncIterable[tuple[str, Tensor]]


class Synced:
    """Stands before the kept class, whose other methods stay."""

    config: RolloutConfig
    model_config: HFModelConfig

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options)
        if self.model_config.lora_rank > 0:
            # This server keeps its base model while it sleeps. At level 2 the worker would send it at each step.
            self.sleep_level = 1

    @cached_property
    def installed(self) -> Any:
        adapter = installed_verl.load("verl.workers.rollout.vllm_rollout:ServerAdapter")(
            settings.for_installed(self.config), self.model_config, None, getattr(self, "replica_rank", -1)
        )
        adapter.server_handle = Handle(partial(ray.get_actor, f"vllm_server_{adapter.replica_rank}_0"))
        return adapter

    async def resume(self, tags: list[str]) -> None:
        await self.installed.resume(tags)

    async def release(self) -> None:
        await self.installed.release()

    async def update_weights(self, weights: Weights, *args: object, **options: Any) -> None:
        if hasattr(options.get("peft_config"), "to_dict"):
            options["peft_config"] = options["peft_config"].to_dict()
        served = _with_single_experts(weights, self.model_config.hf_config.model_type)
        await self.installed.update_weights(served, *args, **options)


class ForServers(Synced):
    """For `vLLMAsyncRollout`, in which vLLM's own worker ran up to 0.7.0."""

    def _init_zeromq(self) -> None:
        """No engine will call."""

    def get_zeromq_address(self) -> NoReturn:
        raise UnavailableError(
            "This project starts vLLM with its own copy of `launch_servers` or `launch_server`, which needs the "
            "older vLLM. To run with --keep, have that method call `super()`, or remove it."
        )


class ForBatches(Synced):
    """For `vLLMRollout`, the rollout of `mode=sync`."""

    def __init__(self, *args: object, **options: object) -> None:
        with _start_server.apply(self):
            super().__init__(*args, **options)


@patch("verl.workers.rollout.vllm_rollout.vllm_rollout_spmd:LLM", only_there=True)
def _start_server(rollout: ForBatches, _llm: Original, **options: object) -> object:
    """A kept verl 0.6 builds vLLM inside the worker, and reaches into it in ways that the newer vLLM has lost."""
    from verl_compat.kept_verl.sync_engine import SyncEngine

    return SyncEngine(rollout.config, rollout.model_config, rollout.installed, options)


async def _with_single_experts(weights: Weights, model_type: str) -> AsyncIterator[tuple[str, Tensor]]:
    """transformers 5 holds a layer's experts in one tensor, and vLLM loads them one by one."""
    # Those two packages would import every training engine.
    split = installed_verl.load(
        "verl.workers.engine.fsdp.utils:unfuse_moe_params", skipping=("verl.workers.engine", "verl.workers.engine.fsdp")
    )
    async for weight in installed_verl.load("verl.workers.rollout.utils:ensure_async_iterator")(weights):
        for part in split([weight], model_type):
            yield part
