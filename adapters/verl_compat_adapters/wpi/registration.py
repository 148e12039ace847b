"""Puts an engine into verl's registry without being the one to import it.

verl loads its external modules in every process, while ``verl`` itself is half imported. Its registry's module takes
seconds to load and needs packages that verl does not declare.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_REGISTRY_MODULE = "verl.checkpoint_engine.base"


def register_with_verl(backend: str, engine: type) -> None:
    def register(module: ModuleType) -> None:
        module.CheckpointEngineRegistry.register(backend)(engine)

    if _REGISTRY_MODULE in sys.modules:
        register(sys.modules[_REGISTRY_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport(register))


class _AfterImport:
    """Calls back when the registry's module has run, and then takes itself out of ``sys.meta_path``."""

    def __init__(self, callback: Callable[[ModuleType], None]) -> None:
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _REGISTRY_MODULE or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback(module)

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec
