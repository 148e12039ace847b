"""A vLLM platform plugin for the CPU. It stands in for kernels and device memory; all else is vLLM's own.

Our wheel declares no entry point for it. `cpu_cluster` writes one into its own folder, so a vLLM outside a test
cluster never learns of it.
"""

from __future__ import annotations

import os
from pathlib import Path

_ENTRY_POINTS = f"[vllm.platform_plugins]\nverl_compat_cpu = {__name__}:platform\n"


def declare(folder: Path) -> None:
    """Let the processes that have `folder` on their path find the plugin."""
    record = folder / "verl_compat_cpu-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: verl-compat-cpu\nVersion: 0\n")
    (record / "entry_points.txt").write_text(_ENTRY_POINTS)


def platform() -> str | None:
    return f"{__name__}.platform.Platform" if "VERL_COMPAT_CLUSTER" in os.environ else None
