"""Checkpoint engines by name, on releases with and without verl's registry."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf

from verl_compat.adapter_paths import CHECKPOINT_ENGINES as SHIPPED
from verl_compat.cluster import environment
from verl_compat.errors import ConfigError
from verl_compat.installed import traits

T = TypeVar("T", bound=type)

DEFAULT_BACKEND = "object_store"
_registered: dict[str, type] = {}


def register_checkpoint_engine(name: str) -> Callable[[T], T]:
    """Class decorator that lets `checkpoint_engine.backend=<name>` select an engine on every release."""

    def register(cls: T) -> T:
        _registered[name] = cls
        if traits.ENGINE_REGISTRY:
            from verl.checkpoint_engine.base import CheckpointEngineRegistry

            CheckpointEngineRegistry.register(name)(cls)
        return cls

    return register


def find_engine(name: str, module: str | None = None) -> Any:
    """The engine class for a backend name, after importing the module that registers it."""
    if module:
        importlib.import_module(module)
    known = _registered
    if traits.ENGINE_REGISTRY:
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


def engine_key() -> str:
    # Older releases' RolloutConfig refuses keys that it does not know.
    return "actor_rollout_ref.rollout.checkpoint_engine" if traits.ENGINE_REGISTRY else "checkpoint_engine"


def engine_module(config: DictConfig) -> str | None:
    """The module whose import registers the job's checkpoint engine, if it needs one."""
    for node in (engine_key(), "checkpoint_engine"):
        if module := OmegaConf.select(config, f"{node}.custom_backend_module"):
            return module
    shipped = SHIPPED.get(OmegaConf.select(config, f"{engine_key()}.backend"))
    return shipped and shipped.partition(":")[0]


def check_backend(config: DictConfig) -> None:
    # verl's own engines import only where there is a GPU, which the driver may lack.
    if (module := engine_module(config)) or not traits.ENGINE_REGISTRY:
        find_engine(OmegaConf.select(config, f"{engine_key()}.backend"), module)


def loading_variables(config: DictConfig) -> dict[str, str]:
    """0.7.1 has engines but no setting that loads one, so its workers need a variable."""
    module = engine_module(config)
    if module and traits.ENGINE_REGISTRY and "custom_backend_module" not in OmegaConf.select(config, engine_key()):
        return environment.with_external_module(module)
    return {}
