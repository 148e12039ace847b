"""What a project's own agent loop is written against."""

from __future__ import annotations

from typing import Any

from verl.experimental.agent_loop import agent_loop as verls
from verl.workers.rollout.llm_server import LLMServerClient

from verl_compat.running.older.absent import Absent


class AgentLoopBase(verls.AgentLoopBase):
    _class_initialized = False

    def __init__(self, trainer_config: Any, server_manager: Any, tokenizer: Any, processor: Any, **options: Any):
        self.init_class(config=trainer_config.config, tokenizer=tokenizer, processor=processor, **options)
        super().__init__(trainer_config, server_manager, tokenizer, processor, **options)

    @classmethod
    def init_class(cls, config: Any, tokenizer: Any, processor: Any, **options: Any) -> None:
        cls._class_initialized = True


class _TypeOfClients(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, LLMServerClient)


class AsyncLLMServerManager(Absent, metaclass=_TypeOfClients):
    """The type of a loop's `server_manager`, for annotations and for the libraries that check them."""

    advice = "It can be named as a type, and not built. An agent loop has one as self.server_manager."
