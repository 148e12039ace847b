"""The variables and the runtime environment that Ray's workers start with."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original

#: verl imports each module in this comma-separated list when it is itself imported.
EXTERNAL_MODULES = "VERL_USE_EXTERNAL_MODULES"
#: Under `uv run`, Ray passes the runtime environment through this module's `hook`.
MODULE = "ray._private.runtime_env.uv_runtime_env_hook"


def split_modules(listed: str | None) -> list[str]:
    return [module for module in map(str.strip, (listed or "").split(",")) if module]


def join_modules(*lists: str | None) -> str:
    """One value for `EXTERNAL_MODULES` that keeps the order of `lists`, and names each module once."""
    return ",".join(dict.fromkeys(module for listed in lists for module in split_modules(listed)))


def with_external_module(module: str) -> dict[str, str]:
    """The variables for an actor that loads `module` too. Ray's runtime environment would hide the inherited list."""
    import ray

    of_job = ray.get_runtime_context().runtime_env.get("env_vars", {})
    return {EXTERNAL_MODULES: join_modules(of_job.get(EXTERNAL_MODULES, os.environ.get(EXTERNAL_MODULES)), module)}


def taking_verl_runtime_env() -> ExitStack:
    """Inside this block, `ray.init` accepts verl's runtime environment."""
    # Older Rays know nothing of uv.
    return _drop_nulls.apply() if find_spec(MODULE) else ExitStack()


@patch("ray._private.runtime_env.uv_runtime_env_hook:hook", only_there=True)
def _drop_nulls(hook: Original, runtime_env: Mapping[str, object] | None) -> object:
    """verl passes `working_dir=None`, which Ray takes for a path under `uv run`."""
    return hook({key: value for key, value in (runtime_env or {}).items() if value is not None})


@patch("ray.actor:ActorClass.options")
def start_vllm_on_v1(with_options: Any, **options: Any) -> object:
    """verl's servers need vLLM's V1 engine. Up to 0.10 vLLM falls back to V0 in an async actor, unless it is told."""
    is_server = with_options.__self__.__ray_metadata__.class_name == "vLLMHttpServer"
    if is_server and hasattr(sys.modules.get("vllm.envs"), "VLLM_USE_V1"):
        # For this actor alone: the job's own runtime environment is fixed once Ray is joined.
        own = options.get("runtime_env") or {}
        options["runtime_env"] = {**own, "env_vars": {**own.get("env_vars", {}), "VLLM_USE_V1": "1"}}
    return with_options(**options)
