"""Gives a v1 job a TransferQueue of its own.

Each of the job's actors imports this module in the middle of `import verl`, so it must import no trainer.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from omegaconf import DictConfig, OmegaConf
from ray.runtime_env import RuntimeEnv

from verl_compat.cluster.environment import EXTERNAL_MODULES, join_modules, with_external_module
from verl_compat.installed.choices import put
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    from verl_compat.installed.protocols import Original

_SHARED_NAMESPACE = "transfer_queue"
NAMESPACE_VARIABLE = "VERL_COMPAT_QUEUE_NAMESPACE"
_STORAGE_NODES = "backend.SimpleStorage.required_node_resource"


@contextmanager
def running(config: DictConfig) -> Iterator[None]:
    """The actors that are started in this block find the queue."""
    import transfer_queue

    # verl's own runner sets it here too. Any earlier, it would change Ray's runtime environment.
    config.transfer_queue.enable = True
    with prepare(config.transfer_queue):
        transfer_queue.init(config.transfer_queue)
        try:
            yield
        finally:
            transfer_queue.close()


def prepare(queue_config: DictConfig) -> ExitStack:
    """For the queue that this process starts next. Returns the undo."""
    if OmegaConf.select(queue_config, _STORAGE_NODES) is None:
        # TransferQueue puts its storage on every node, and fails on a head node that offers no CPUs.
        put(queue_config, _STORAGE_NODES, "CPU")
    return _using(f"{_SHARED_NAMESPACE}_{uuid4().hex}")


@patch("ray:get_actor")
def find_own_queue(own: str, get_actor: Original, name: str, namespace: str | None = None) -> ActorHandle:
    """TransferQueue looks for its controller in one namespace for the whole cluster, and would find another job's."""
    return get_actor(name, own if namespace == _SHARED_NAMESPACE else namespace)


@patch("ray.actor:ActorClass._remote")
def start_with_own_queue(own: str, start: Original, *args: object, **options: Any) -> ActorHandle:
    """TransferQueue's actors go into the job's own namespace, and every other actor must learn which that is."""
    if options.get("namespace") == _SHARED_NAMESPACE or str(options.get("name")).startswith("TransferQueue"):
        return start(*args, **{**options, "namespace": own})
    runtime_env = dict(options.get("runtime_env") or {})
    variables = runtime_env.get("env_vars") or {}
    modules = join_modules(variables.get(EXTERNAL_MODULES), with_external_module(__name__)[EXTERNAL_MODULES])
    runtime_env["env_vars"] = {**variables, EXTERNAL_MODULES: modules, NAMESPACE_VARIABLE: own}
    return start(*args, **{**options, "runtime_env": RuntimeEnv(**runtime_env)})


def _using(namespace: str) -> ExitStack:
    undo = find_own_queue.apply(namespace)
    undo.push(start_with_own_queue.apply(namespace))
    return undo


# In the job's actors, verl imports this module as it is itself imported.
if _namespace := os.environ.get(NAMESPACE_VARIABLE):
    _using(_namespace)
