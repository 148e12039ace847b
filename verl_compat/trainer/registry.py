"""Trainers by name, for `async_training.trainer_name`."""

import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TypeVar

from verl_compat.errors import ConfigError
from verl_compat.shipped import TRAINERS
from verl_compat.trainer.base import Trainer

T = TypeVar("T", bound=type[Trainer])

_SHIPPED = {
    **TRAINERS,
    # The default of trainer_name in the llm-d fork of verl, where it means no hooks.
    "fully_async": "verl_compat.trainer.base:Trainer",
}
_registered: dict[str, type[Trainer]] = {}


def register_trainer(name: str) -> Callable[[T], T]:
    """Class decorator that lets `async_training.trainer_name=<name>` select a `Trainer` subclass."""
    if not isinstance(name, str):
        raise TypeError('register_trainer takes a name: write @register_trainer("mine").')

    def register(cls: T) -> T:
        _require_trainer(name, cls)
        taken = _dotted(_registered[name]) if name in _registered else _SHIPPED.get(name)
        # Running a notebook cell or reloading a module defines the same class again.
        if taken is not None and taken != _dotted(cls) and (name in _registered or not _ours(cls)):
            raise ConfigError(f"The trainer name {name!r} already belongs to {taken}. Choose another name.")
        _registered[name] = cls
        return cls

    return register


def find_trainer(name: str) -> type[Trainer]:
    if name in _registered:
        return _registered[name]
    paths = {point.name: point.value for point in entry_points(group="verl_compat.trainers")} | _SHIPPED
    if name not in paths:
        raise ConfigError(
            f"No trainer is named {name!r}. Known trainers: {', '.join(sorted({*paths, *_registered}))}. "
            "Import the module that calls register_trainer before calling run."
        )
    return _require_trainer(name, pkgutil.resolve_name(paths[name]))


def _require_trainer(name: str, cls: object) -> type[Trainer]:
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise TypeError(f"The trainer {name!r} must be a subclass of verl_compat.Trainer, not {cls!r}.")
    return cls


def _dotted(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _ours(cls: type) -> bool:
    return cls.__module__.startswith("verl_compat_adapters.")
