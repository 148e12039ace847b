"""The checkpoint engine ``wpi``; see docs/wpi.md. Importing this registers it, and loads no verl or torch."""

from .engine import WPICheckpointEngine
from .registration import register_with_verl

__all__ = ["WPICheckpointEngine"]

register_with_verl("wpi", WPICheckpointEngine)
