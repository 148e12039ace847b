"""Under `uv run`, Ray passes a job's runtime environment through a hook that starts each worker with uv too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

MODULE = "ray._private.runtime_env.uv_runtime_env_hook"
Hook = Callable[[Mapping[str, Any] | None], dict[str, Any]]


def without_nulls(hook: Hook) -> Hook:
    """verl passes `working_dir=None`, which the hook takes for a path."""
    return lambda given: hook({key: value for key, value in (given or {}).items() if value is not None})


@contextmanager
def taking_verls_runtime_env() -> Iterator[None]:
    from unittest import mock

    if find_spec(MODULE) is None:  # Older Rays know nothing of uv.
        yield
        return
    module = import_module(MODULE)
    with mock.patch.object(module, "hook", without_nulls(module.hook)):
        yield
