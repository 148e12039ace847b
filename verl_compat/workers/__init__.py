"""The actor, the reference policy and the critic, with one interface over both kinds of verl worker."""

from verl_compat.workers.workers import Workers

__all__ = ["Workers"]
