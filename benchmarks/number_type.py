"""A published model takes minutes for a step in bfloat16, on a CPU with no instructions for it."""

import runpy
from pathlib import Path


def fastest():
    """The overrides that examples/real.py chooses on this CPU: none, or those for float32."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/real.py"))
    return example["in_float32"]() if example["cpu_is_slow_in_bfloat16"]() else []
