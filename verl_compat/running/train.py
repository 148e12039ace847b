"""``python -m verl_compat.running.train CONFIG_NAME [OVERRIDE ...]``: trains with `verl_compat.run`."""

from __future__ import annotations

import sys

from verl_compat.config import build
from verl_compat.trainer import run

if __name__ == "__main__":
    name, *overrides = sys.argv[1:]
    config = build(None, overrides, config_name=name).config
    run(config, mode="fully_async" if name.startswith("fully_async") else "colocated")
