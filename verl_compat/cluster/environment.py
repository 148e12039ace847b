"""The variables and the runtime environment that Ray's workers start with."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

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


MODULE = "ray._private.runtime_env.uv_runtime_env_hook"
Hook = Callable[[Mapping[str, Any] | None], dict[str, Any]]


def without_nulls(hook: Hook) -> Hook:
    """verl passes `working_dir=None`, which the hook takes for a path."""
    return lambda given: hook({key: value for key, value in (given or {}).items() if value is not None})


@contextmanager
def taking_verl_runtime_env() -> Iterator[None]:
    from unittest import mock

    if find_spec(MODULE) is None:  # Older Rays know nothing of uv.
        yield
        return
    module = import_module(MODULE)
    with mock.patch.object(module, "hook", without_nulls(module.hook)):
        yield
