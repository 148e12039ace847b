"""Agent loops that are written once and run in the workers of every release."""

from verl_compat.agent_loop.base import AgentLoop, Response
from verl_compat.agent_loop.output import AgentOutput
from verl_compat.agent_loop.registry import register_agent_loop, with_agent_loops
from verl_compat.agent_loop.tools import tool

__all__ = ["AgentLoop", "AgentOutput", "Response", "register_agent_loop", "tool", "with_agent_loops"]
