"""Launch scripts and YAML: entry points, and the config keys that they set."""

from verl_compat._moved import keep_released_paths

keep_released_paths(__path__)
