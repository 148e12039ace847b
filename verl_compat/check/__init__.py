"""What `verl-compat check`, `fix` and `run` are made of. None of it is a Python interface."""

from verl_compat._moved import keep_released_paths

keep_released_paths(__path__)
