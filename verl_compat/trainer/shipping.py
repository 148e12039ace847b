"""Carries the user's classes and functions, and the request to stop, from the driver to the job's actors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from uuid import uuid4

_NAMESPACE = "verl_compat"


def pack(value: Any) -> bytes:
    """Pickle by name what a worker can import, and by value what it cannot, such as a test's classes."""
    from ray import cloudpickle

    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if module is None or _importable(module):
        return cloudpickle.dumps(value)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _importable(module: Any) -> bool:
    if (file := getattr(module, "__file__", None)) is None or module.__name__ == "__main__":
        return True
    top = module.__name__.partition(".")[0]
    spec = next(filter(None, (finder.find_spec(top, None) for finder in [PathFinder, *sys.meta_path])), None)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return any(Path(file).is_relative_to(place) for place in places)


@contextmanager
def slot() -> Iterator[str]:
    """A fresh key in Ray's cluster-wide store, emptied on exit."""
    import ray
    from ray.experimental import internal_kv

    key = uuid4().hex
    try:
        yield key
    finally:
        if ray.is_initialized():
            internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


def write(key: str, data: bytes) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, data, namespace=_NAMESPACE)


def read(key: str) -> bytes | None:
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
