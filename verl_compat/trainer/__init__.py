"""One trainer with hooks on every verl release; see docs/trainer.md."""

from verl_compat._moved import keep_released_paths
from verl_compat.native.checkpoint_engines import register_checkpoint_engine
from verl_compat.trainer.base import Trainer
from verl_compat.trainer.launch import run
from verl_compat.trainer.registry import register_trainer

__all__ = ["Trainer", "register_checkpoint_engine", "register_trainer", "run"]

keep_released_paths(__path__)
