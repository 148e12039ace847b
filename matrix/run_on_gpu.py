"""Runs what needs a GPU with this Python's own verl, vLLM and flash-attn."""

from __future__ import annotations

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = ["tests/adapters/wpi/test_cuda.py", "tests/gpu", "-k", "not (test_workers and cpu)"]
NEEDS = ("verl", "vllm", "flash_attn", "cuda.bindings", "grpc", "pytest", "pytest_timeout")


def lacking() -> list[str]:
    absent = [name for name in NEEDS if not (find_spec(name.partition(".")[0]) and find_spec(name))]
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return absent
    return ["a GPU that torch can use", *absent]


def run(arguments: list[str]) -> int:
    # Chosen tests do not speak for a cell.
    command = [sys.executable, "-m", "pytest", "--full", *TESTS, *(arguments or ["--record"])]
    return subprocess.run(command, cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    if absent := lacking():
        sys.exit(
            f"{sys.executable} lacks {', '.join(absent)}. On a machine with a GPU, activate the environment that "
            "you train in, such as verl's image, and run: pip install -e '.[wpi]' pytest pytest-timeout"
        )
    sys.exit(run(sys.argv[1:]))
