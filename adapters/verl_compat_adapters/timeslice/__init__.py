"""Lets jobs take turns on the trainer's GPUs, through the llm-d time-slicing orchestrator."""

from verl_compat_adapters.timeslice.trainer import TimesliceTrainer

__all__ = ["TimesliceTrainer"]
