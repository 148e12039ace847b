"""What a project's own agent loop is written against, and its client."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ray.actor import ActorHandle
from verl.experimental.agent_loop import agent_loop as installed
from verl.workers.rollout.llm_server import LLMServerClient

from verl_compat.errors import UnavailableError
from verl_compat.legacy_api import older_config
from verl_compat.legacy_api.servers import ServerHandles

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl.experimental.agent_loop.agent_loop import DictConfigWrap


class AgentLoopBase(installed.AgentLoopBase):
    _class_initialized = False

    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: LLMServerClient,
        tokenizer: object,
        processor: object,
        **options: object,
    ):
        self.init_class(config=trainer_config.config, tokenizer=tokenizer, processor=processor, **options)
        super().__init__(trainer_config, server_manager, tokenizer, processor, **options)

    @classmethod
    def init_class(cls, config: DictConfig, tokenizer: object, processor: object, **options: object) -> None:
        cls._class_initialized = True


class _TypeOfClients(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, LLMServerClient)


class AsyncLLMServerManager(metaclass=_TypeOfClients):
    """Building one gives today's client, and annotations that name it accept that."""

    def __new__(
        cls, config: DictConfig, server_handles: object = None, load_balancer_handle: object = None, **_: object
    ) -> LLMServerClient:
        if cls is AsyncLLMServerManager and isinstance(server_handles, ServerHandles):
            return server_handles.client
        if cls is AsyncLLMServerManager and isinstance(load_balancer_handle, ActorHandle):
            return LLMServerClient(older_config.translated(config), load_balancer_handle)
        raise UnavailableError(
            "AsyncLLMServerManager cannot be extended, and works only with the server_handles or the "
            "global_load_balancer of an AgentLoopManager. For other servers, use the client of a verl_compat.Rollout."
        )
