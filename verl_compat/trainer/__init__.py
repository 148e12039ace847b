"""One trainer with hooks on every verl release; see docs/trainer.md."""

from verl_compat.trainer.base import Trainer, register_trainer
from verl_compat.trainer.launch import run
from verl_compat.weight_sync.engines import register_checkpoint_engine

__all__ = ["Trainer", "register_checkpoint_engine", "register_trainer", "run"]
