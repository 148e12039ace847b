"""Carries the reward callable, and the request to stop, from the driver to the job's actors."""

from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

_NAMESPACE = "verl_compat"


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
