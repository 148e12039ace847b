"""For the fork server: a vLLM server is up to three processes, and each would spend ten seconds on imports."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress

PRELOADED = (
    "verl.workers.rollout.vllm_rollout.vllm_async_server",
    f"{__package__}.worker",
    f"{__package__}.attention",
    "vllm.model_executor.models.qwen2",
    "vllm.model_executor.models.llama",
)


def prepare() -> None:
    for name in PRELOADED:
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
