"""The import hook: it supplies missing modules, and missing names in the modules that are there."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

from verl_compat.aliases import contracts, view
from verl_compat.aliases.resolve import Resolver, is_known, refusal
from verl_compat.catalog.stable_names import RECIPE
from verl_compat.catalog.stored import all_modules
from verl_compat.installed import lookup
from verl_compat.installed.detection import detect
from verl_compat.installed.source import KEPT

#: These load what a program asked for.
_WANT_ALIASES = (lookup.__name__, __package__, contracts.ADAPTERS)


class AliasFinder(MetaPathFinder):
    def __init__(self) -> None:
        #: The release whose contracts the program gets, if it is not the installed one.
        self.source: str | None = None
        self._undo = ExitStack()
        self._hooks: dict[str, str] = {}
        self._supplied: set[str] = set()
        self._other_names: defaultdict[str, set[str]] = defaultdict(set)

    @cached_property
    def _resolver(self) -> Resolver:
        return Resolver(lookup.installed_api(), detect().release)

    def attach(self) -> None:
        sys.meta_path.insert(0, self)
        self._extend_loaded()

    def keep_contracts_of(self, source: str) -> None:
        self.source = source
        self._undo.push(resolve_name(contracts.HYDRA).apply(source))
        self._extend_loaded()

    def add_hooks(self, hooks: Mapping[str, str]) -> None:
        """By module: the path of a function that takes the imported module, and returns its undo.

        wrapt's post-import hooks cannot be taken away again, and neither can its finder.
        """
        for name in hooks.keys() - self._hooks.keys():
            self._hooks[name] = hooks[name]
            if name in sys.modules:
                self._hook(sys.modules[name])

    def _hook(self, module: ModuleType) -> None:
        self._undo.push(resolve_name(self._hooks[module.__name__])(module))

    def _after_import(self, module: ModuleType) -> None:
        if module.__name__ in self._hooks:
            self._hook(module)
        if _is_watched(module.__name__):
            self._extend(module)

    def _extend_loaded(self) -> None:
        for name, module in _loaded_modules():
            if module.__name__ == name:
                self._extend(module)

    def detach(self) -> None:
        sys.meta_path.remove(self)
        self._undo.close()
        for name in sorted(self._supplied, reverse=True):
            module = sys.modules.pop(name, None)
            parent, _, child = name.rpartition(".")
            if parent in sys.modules and vars(sys.modules[parent]).get(child, self) is module:
                delattr(sys.modules[parent], child)
        for _, module in _loaded_modules():
            view.hide(module)
            if isinstance(vars(module).get("__getattr__"), _MissingName):
                vars(module)["__getattr__"].remove(module)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _is_watched(name) and name not in self._hooks:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        if spec := next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None):
            if spec.loader is not None:
                spec.loader = _ThenLoader(spec.loader, self._after_import)
            return spec
        if not _is_watched(name):
            return None
        if name == "recipe" or self._has_contracts(name) or self._resolver.has_anything_of(name):
            return ModuleSpec(name, _StandInLoader(self._supply), is_package=True)
        # An import must raise our message, and importlib.util.find_spec must get None. Both call this method with
        # the same arguments, and a spec whose loader raises would tell the second that the module is there.
        if is_known(name) and sys._getframe(2).f_globals.get("__name__") != "importlib.util":
            raise refusal(name)
        return None

    def _has_contracts(self, module: str) -> bool:
        return self.source is not None and contracts.lie_within(module, self.source)

    def _supply(self, empty: ModuleType) -> None:
        name = empty.__name__
        self._supplied.add(name)
        if name == "recipe" and (folder := detect().path.with_name("recipe")).is_dir():
            empty.__path__ = [str(folder)]
        home = None if self._has_contracts(name) else self._resolver.moved_module(name)
        # A package under a second name would load its submodules a second time, so it never stands in whole.
        if home and "__path__" not in vars(real := import_module(home)):
            # The import system returns what it finds here, so the real module keeps its name and its spec.
            sys.modules[name] = real
            self._other_names[home].add(name)
        else:
            self._extend(empty)

    def _extend(self, module: ModuleType) -> None:
        if not isinstance(vars(module).get("__getattr__"), _MissingName):
            vars(module)["__getattr__"] = _MissingName(module, partial(self._stand_in, module.__name__))
        if self.source:
            view.show(module, self.source)

    def _stand_in(self, module: str, name: str) -> str | None:
        for path in (f"{spelling}:{name}" for spelling in (module, *self._other_names[module])):
            submodule = path.replace(":", ".")
            # verl's own name while it is not bound, or a submodule: the import system answers for those.
            if lookup.exists(path) or is_known(submodule) or self._resolver.twin(submodule):
                break
            if place := self._resolver.name(path):
                return place
            if is_known(path):
                raise refusal(path)
        return None


class _MissingName:
    """A module's ``__getattr__``. It remembers places and never objects, so patches and reloads come through."""

    def __init__(self, module: ModuleType, stand_in: Callable[[str], str | None]) -> None:
        self._module = module.__name__
        self._original = vars(module).get("__getattr__")
        self._stand_in = stand_in
        self._places: dict[str, str] = {}

    def __call__(self, name: str) -> object:
        if self._original is not None:
            with suppress(AttributeError):
                return self._original(name)
        if name == "__path__" and any(other.startswith(f"{self._module}.") for other in all_modules()):
            return []  # verl.utils.tokenizer was a plain module before it became a package
        is_wanted = not name.startswith("_") and not _asks_what_verl_has(sys._getframe(1).f_globals)
        if is_wanted and (place := self._places.get(name) or self._stand_in(name)):
            self._places[name] = place
            return lookup.load(place)
        raise AttributeError(f"module {self._module!r} has no attribute {name!r}")

    def remove(self, module: ModuleType) -> None:
        del vars(module)["__getattr__"]
        if self._original is not None:
            vars(module)["__getattr__"] = self._original


class _ThenLoader(Loader):
    """Runs a module's own loader, and then ``then`` on the module."""

    def __init__(self, loader: Loader, then: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._then = then

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)  # runpy and pkgutil ask for code and data

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)


class _StandInLoader(Loader):
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self._fill = fill

    def exec_module(self, module: ModuleType) -> None:
        self._fill(module)


def _asks_what_verl_has(namespace: Mapping[str, str]) -> bool:
    """Our own code must get neither a stand-in nor a refusal when it looks for a name in verl.

    It shares each module object with the program, and Python tells a module's `__getattr__` only the name.
    """
    name = namespace.get("__name__", "")
    return name.startswith("verl_compat.") and not name.startswith(_WANT_ALIASES)


def _is_watched(module: str) -> bool:
    # A kept verl stays as it is, so that a project's `except ImportError` takes the branch that it always took.
    return (module == "recipe" or f"{module}.".startswith(("verl.", f"{RECIPE}."))) and KEPT not in os.environ


def _loaded_modules() -> list[tuple[str, ModuleType]]:
    return [(name, module) for name, module in list(sys.modules.items()) if module and _is_watched(name)]
