"""The adapters that come with this package. The core knows them only by these paths, and loads them when it must.

Entry points would not do: Ray's `py_modules` carry no package metadata.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

TRAINERS = {"timeslice": "verl_compat_adapters.timeslice:TimesliceTrainer"}
#: Importing the module of one of these enters the engine in verl's registry.
CHECKPOINT_ENGINES = {
    "object_store": "verl_compat.weight_sync.object_store:ObjectStoreEngine",
    "wpi": "verl_compat_adapters.wpi:WPICheckpointEngine",
}
#: The projects that have an adapter, by their top package.
PROJECTS = ("rllm", "trinity")
#: Their modules that only work on the installed verl once they are patched.
ADAPTED_MODULES = {
    "rllm.trainer.verl.utils": "verl_compat_adapters.rllm.patches:in_utils",
    "rllm.trainer.verl.verl_backend": "verl_compat_adapters.rllm.patches:in_backend",
    "trinity.trainer.verl.config": "verl_compat_adapters.trinity.patches:in_config",
    "trinity.trainer.verl.monkey_patch": "verl_compat_adapters.trinity.patches:in_engine_patches",
}
#: All that `aliases.install()` patches in them. Each function takes the imported module, and returns the undo.
PROJECT_PATCHES = {
    **ADAPTED_MODULES,
    "rllm.trainer.verl.agent_workflow_trainer": "verl_compat_adapters.rllm.patches:in_workflow_trainer",
}
#: The upstream plugins that those engines replace.
_REPLACED_PLUGINS = {"wpi_verl_plugin": "wpi"}
#: Modules with the functions that are called below.
_SETTINGS = ("verl_compat_adapters.timeslice.settings",)


def engine_module(backend: object, module: object = None) -> str | None:
    """The adapter to name as `custom_backend_module`, for this backend or in place of this module."""
    name = backend if module is None else _REPLACED_PLUGINS.get(str(module).partition(".")[0])
    path = CHECKPOINT_ENGINES.get(str(name), "")
    return path.partition(":")[0] if path.startswith("verl_compat_adapters.") else None


def job_variables() -> dict[str, str]:
    """The variables of this process that the adapters need in the job's actor."""
    return {name: value for module in _settings() for name, value in import_module(module).job_variables().items()}


def pinning_required_by() -> str | None:
    """The name of an adapter's setting that demands a pin for every pool, if one is on."""
    return next(filter(None, (import_module(module).pinning_required_by() for module in _settings())), None)


def refuse_shared_gpus() -> None:
    """For a job that takes no lock. An adapter's variables may say that other jobs use its GPUs too."""
    for module in _settings():
        import_module(module).refuse_job_without_lock()


def _settings() -> tuple[str, ...]:
    # A job may send only the core to its cluster.
    return _SETTINGS if find_spec("verl_compat_adapters") else ()
