"""Checkpoint engines by name, on releases with and without verl's registry."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from verl_compat.errors import ConfigError
from verl_compat.native import traits

T = TypeVar("T", bound=type)

DEFAULT_BACKEND = "object_store"
# Importing one of these modules enters its engine in verl's registry.
SHIPPED = {
    DEFAULT_BACKEND: "verl_compat.trainer.object_store:ObjectStoreEngine",
    "wpi": "verl_compat_adapters.wpi:WPICheckpointEngine",
}
_registered: dict[str, type] = {}


def verl_has_engines() -> bool:
    return bool(traits.PUSHES_WEIGHTS)


def register_checkpoint_engine(name: str) -> Callable[[T], T]:
    """Class decorator that lets `checkpoint_engine.backend=<name>` select an engine on every release."""

    def register(cls: T) -> T:
        _registered[name] = cls
        if verl_has_engines():
            from verl.checkpoint_engine.base import CheckpointEngineRegistry

            CheckpointEngineRegistry.register(name)(cls)
        return cls

    return register


def find_engine(name: str, module: str | None = None) -> Any:
    """The engine class for a backend name, after importing the module that registers it."""
    if module:
        importlib.import_module(module)
    known = _registered
    if verl_has_engines():
        from verl.checkpoint_engine import CheckpointEngineRegistry

        known = CheckpointEngineRegistry._registry
    if name not in known and name in SHIPPED:
        return pkgutil.resolve_name(SHIPPED[name])
    if name not in known:
        names = ", ".join(sorted({*known, *SHIPPED} - {"naive"}))
        raise ConfigError(
            f"checkpoint_engine.backend={name} is not available with this install. Choose one of {names}, "
            "install what the engine needs, or name its module in checkpoint_engine.custom_backend_module."
        )
    return known[name]
