"""Gives some modules an `import` statement of their own. Their source and their bytecode stay as they are."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

#: It is called as `builtins.__import__` is.
Import = Callable[..., object]


def redirect(packages: tuple[str, ...], importer: Import) -> None:
    """From now on these packages, and the modules in them, import through `importer`."""
    # Behind the import hooks, which ask the other finders and wrap what they find.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(tuple(f"{name}." for name in packages), importer))


@dataclass(frozen=True)
class _Finder:
    prefixes: tuple[str, ...]
    importer: Import

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if f"{name}.".startswith(self.prefixes) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self.importer)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, importer: Import) -> None:
        super().__init__(name, path)
        self._importer = importer

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._importer}
        super().exec_module(module)
