"""What `verl-compat run` changes in rllm's modules as they are imported. rllm's own code does the rest."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from omegaconf import DictConfig, OmegaConf

from verl_compat.maths import changes
from verl_compat_adapters.rllm.shared_keys import SHARED

#: The release whose numbers rllm's users know.
WRITTEN_FOR = "0.8.0"


def in_utils(utils: ModuleType) -> dict[str, Any]:
    """rllm's `sync_config` keeps its rules, and writes to the keys that this verl has."""
    if not hasattr(utils, "_SHARED_KEYS"):
        return {}
    rllms = utils.sync_config

    def sync_config(config: DictConfig, *args: Any, **options: Any) -> None:
        with mock.patch.object(utils, "_SHARED_KEYS", list(_present(utils._SHARED_KEYS, config))):
            rllms(config, *args, **options)
        changes.follow(config, WRITTEN_FOR, "actor")

    return {"sync_config": sync_config}


def _present(pairs: list[tuple[str, str]], config: DictConfig) -> Iterator[tuple[str, str]]:
    names = {name: shared.verl for shared in SHARED for name in shared.verl}
    for key, rllm_key in pairs:
        # rllm's own name comes first, so that an override of it reaches the others through `rllm.*`.
        homes = [name for name in dict.fromkeys((key, *names.get(key, ()))) if _has(config, name)]
        # Without a home the engine has no routing replay, and rllm itself refuses that.
        for name in homes if homes or rllm_key.endswith(".router_replay") else [key]:
            yield name, rllm_key


def _has(config: DictConfig, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return name in list(OmegaConf.select(config, section) or ())


def in_backend(backend: ModuleType) -> dict[str, Any]:
    if not hasattr(backend, "CheckpointEngineManager"):
        return {}
    original = backend.CheckpointEngineManager

    def create(config: Any, trainer: Any, replicas: Any) -> Any:
        return original(config, trainer, replicas)  # 0.9.0 renames the second parameter.

    return {"CheckpointEngineManager": create}
