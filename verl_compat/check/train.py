"""``python -m verl_compat.check.train CONFIG_NAME [OVERRIDE ...]``: verl's entry point, by way of `verl_compat.run`."""

from __future__ import annotations

import sys

import verl_compat
from verl_compat.config import build

if __name__ == "__main__":
    name, *overrides = sys.argv[1:]
    config = build(None, overrides, config_name=name).config
    verl_compat.run(config, mode="fully_async" if name.startswith("fully_async") else "colocated")
