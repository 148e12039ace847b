"""The checkpoint engine ``wpi``; see docs/wpi.md. Importing this registers it, and loads no verl or torch."""

from types import ModuleType

import wrapt

from .engine import WPICheckpointEngine

__all__ = ["WPICheckpointEngine"]


@wrapt.when_imported("verl.checkpoint_engine.base")
def _register(base: ModuleType) -> None:
    """Waits for someone else to import the registry, which takes seconds and needs packages that verl does not declare.

    verl loads its external modules in every process, while ``verl`` itself is half imported.
    """
    base.CheckpointEngineRegistry.register("wpi")(WPICheckpointEngine)
