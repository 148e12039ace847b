"""Checkpoint engines by name, on releases with and without verl's registry."""

import importlib
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf

from verl_compat.adapter_paths import CHECKPOINT_ENGINES as SHIPPED
from verl_compat.cluster import environment, placement
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed import traits
from verl_compat.installed.choices import put

T = TypeVar("T", bound=type)

#: For a job that names none, where its nodes cannot use NCCL.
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


def names_backend(config: DictConfig) -> bool:
    """`naive` is verl's default, and cannot reach a rollout on other GPUs."""
    return OmegaConf.select(config, f"{engine_key()}.backend") not in (None, "naive")


def choose_for_nodes(config: DictConfig, *, yields_gpus: bool) -> None:
    """For a job that names no backend, once its nodes are there. The driver may have neither a GPU nor cupy."""
    import ray

    # Ray would hide the GPUs from a task that takes none.
    kinds = ("CUDA", "HIP", "ROCR", "ASCEND_RT")
    variables = {f"RAY_EXPERIMENTAL_NOSET_{kind}_VISIBLE_DEVICES": "1" for kind in kinds}
    found = set(
        ray.get(placement.start_beside_free_gpus(_best_backend, runtime_env={"env_vars": variables}, max_calls=1))
    )
    if found == {"nccl"}:
        put(config, f"{engine_key()}.backend", "nccl")
        if yields_gpus:
            # A group that reaches the rollout cannot outlive the trainer's turn.
            put(config, f"{engine_key()}.engine_kwargs.nccl.rebuild_group", True)
    elif found - {None}:
        step = "install cupy and pyzmq on every GPU node" if traits.ENGINE_REGISTRY else "move to verl 0.7.1 or later"
        warnings.warn(
            f"The weights will go through Ray's object store, which is slow on GPUs. For verl's NCCL engine, {step}. "
            f"To keep this way with no warning, set {engine_key()}.backend={DEFAULT_BACKEND}.",
            VerlCompatWarning,
            stacklevel=1,
        )


def _best_backend() -> str | None:
    """On this node. None where the GPUs are pretended."""
    from verl.utils.device import get_device_name

    if get_device_name() == "cpu":
        return None
    try:
        find_engine("nccl")
    except ConfigError:
        return DEFAULT_BACKEND
    return "nccl"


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
