"""verl's inference servers and agent loops, built and driven in one way on every release."""

from verl_compat.rollout.rollout import Rollout, init_agent_loop_manager

__all__ = ["Rollout", "init_agent_loop_manager"]
