"""Names that mean the same on every release: verl's own objects where they fit, ours where they do not."""

from verl_compat._moved import keep_released_paths

keep_released_paths(__path__)
