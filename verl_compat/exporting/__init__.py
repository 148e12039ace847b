"""Turns a checkpoint of any release into a Hugging Face folder."""

from verl_compat.exporting.stages import export

__all__ = ["export"]
