"""What `verl-compat run` changes in rllm's modules as they are imported. rllm's own code does the rest."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.installed import traits
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original
from verl_compat.installed.source import SOURCE
from verl_compat.maths import changes
from verl_compat_adapters.rllm.shared_keys import SHARED

#: The release whose numbers rllm's users know.
WRITTEN_FOR = "0.8.0"


def in_utils(utils: ModuleType) -> ExitStack:
    return sync_installed_keys.on(utils, utils._SHARED_KEYS) if hasattr(utils, "_SHARED_KEYS") else ExitStack()


def in_backend(backend: ModuleType) -> ExitStack:
    manager = vars(backend).get("CheckpointEngineManager")
    return accept_trainer.on(manager) if manager else ExitStack()


def in_workflow_trainer(module: ModuleType) -> ExitStack:
    trainer = vars(module).get("AgentWorkflowPPOTrainer")
    # An older rllm gets its maths with the older trainer.
    return give_maths.on(trainer) if trainer and not os.environ.get(SOURCE) else ExitStack()


@patch("rllm.trainer.verl.agent_workflow_trainer:AgentWorkflowPPOTrainer.init_workers", when=traits.SERVER_MANAGER)
def give_maths(init_workers: Any) -> None:
    """rllm's `agent_ppo_trainer` never calls `sync_config`, so it would have the installed release's maths."""
    changes.follow(init_workers.__self__.config, WRITTEN_FOR, "actor")
    init_workers()


@patch("rllm.trainer.verl.utils:sync_config")
def sync_installed_keys(
    pairs: list[tuple[str, str]], sync: Original, config: DictConfig, *args: object, **options: object
) -> None:
    """rllm writes `actor.router_replay.mode`, which 0.9.1 lacks and the engine of 0.8.0 does not read.

    `pairs` is rllm's own list of shared keys. The unified trainer also gets its maths here.
    """
    as_written = pairs.copy()
    pairs[:] = _present(as_written, config)
    try:
        sync(config, *args, **options)
    finally:
        pairs[:] = as_written
    changes.follow(config, WRITTEN_FOR, "actor")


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


@patch("verl.checkpoint_engine.base:CheckpointEngineManager.__init__")
def accept_trainer(create: Original, *args: object, **options: object) -> None:
    """rllm passes `trainer=`, and 0.9.0 renames that parameter."""
    if "trainer" in options:
        args += tuple(options.pop(name) for name in ("config", "trainer") if name in options)
    create(*args, **options)
