"""The variables that a job's Ray workers get."""

from __future__ import annotations

import os

#: verl imports each module in this comma-separated list when it is itself imported.
EXTERNAL_MODULES = "VERL_USE_EXTERNAL_MODULES"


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
