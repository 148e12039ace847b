"""Keeps the settings that rllm and verl share equal in both namespaces."""

from verl_compat_adapters.rllm.sync import sync_config

__all__ = ["sync_config"]
