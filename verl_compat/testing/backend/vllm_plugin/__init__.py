"""A vLLM platform plugin for the CPU. It stands in for kernels and device memory; all else is vLLM's own.

Our wheel declares no entry point for it. `cpu_cluster` writes one into its own folder, so a vLLM outside a test
cluster never learns of it.
"""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path

from verl_compat.installed.source import KEPT

_ENTRY_POINTS = f"[vllm.platform_plugins]\nverl_compat_cpu = {__name__}:platform\n"
_PRELOADED = (
    "verl.workers.rollout.vllm_rollout.vllm_async_server",
    f"{__name__}.worker",
    f"{__name__}.attention",
    "vllm.model_executor.models.qwen2",
    "vllm.model_executor.models.llama",
)


def declare(folder: Path) -> None:
    """Let the processes that have `folder` on their path find the plugin."""
    record = folder / "verl_compat_cpu-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: verl-compat-cpu\nVersion: 0\n")
    (record / "entry_points.txt").write_text(_ENTRY_POINTS)


def platform() -> str | None:
    if "VERL_COMPAT_CLUSTER" not in os.environ:
        return None
    if KEPT in os.environ and "verl" not in sys.modules:
        importlib.import_module("verl_compat.testing.backend.patches").install_in_engine()
    return f"{__name__}.platform.Platform"


def preload() -> None:
    """For the fork server: a vLLM server is up to three processes, and each would spend ten seconds on imports."""
    for name in (*_PRELOADED, *["verl_compat.kept_verl.server"] * (KEPT in os.environ)):
        # A job that needs a module with a missing dependency reports that itself.
        with suppress(ImportError):
            importlib.import_module(name)
    for name, module in list(sys.modules.items()):
        # vLLM spawns when it is in a Ray actor, because a fork could not use Ray. Its own processes do not.
        if name.startswith("vllm.") and "_maybe_force_spawn" in vars(module):
            vars(module)["_maybe_force_spawn"] = lambda: None
    if registry := sys.modules.get("vllm.model_executor.models.registry"):
        # It inspects each model class in a new Python, to keep CUDA out of this one.
        vars(registry)["_run_in_subprocess"] = lambda function: function()
