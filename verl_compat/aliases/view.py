"""Shows a program the older release's contracts, while verl and the libraries go on seeing verl's own objects.

Only the caller's frame can tell them apart. Both write `from verl.x import Name`, and Python has one module object for
each name. A second module for the program would not get the program's patches to verl, or be found by pickle.
"""

from __future__ import annotations

import os
import sys
from types import FrameType, ModuleType

from verl_compat.aliases import contracts
from verl_compat.errors import UnavailableError
from verl_compat.installed import lookup

# The picklers look an object up by its name, to see that they get the same one back.
_LIBRARIES = sys.stdlib_module_names | {"verl", "verl_compat", "ray", "cloudpickle", "dill", "multiprocess"}
_MOCK = os.path.join("unittest", "mock.py")


def show(module: ModuleType, source: str) -> None:
    if not isinstance(module, _Viewed) and (found := contracts.in_module(module.__name__, source)):
        names = {name: _OlderName(contract) for name, contract in found.items()}
        module.__class__ = type("module", (_Viewed, type(module)), names)


def hide(module: ModuleType) -> None:
    if isinstance(module, _Viewed):
        module.__class__ = type(module).__bases__[1]


class _Viewed(ModuleType):
    pass


class _OlderName:
    def __init__(self, contract: contracts.Contract) -> None:
        self._contract = contract

    def __get__(self, module: ModuleType | None, _: type | None = None) -> object:
        if module is None:
            return self
        if _is_program(_asker().f_globals):
            return lookup.load(self._contract.place)
        try:
            return vars(module)[self._contract.name]
        except KeyError:
            raise AttributeError(self._contract.name) from None

    def __set__(self, module: ModuleType, value: object) -> None:
        caller = _asker()
        if _is_program(caller.f_globals):
            raise UnavailableError(
                f"{caller.f_code.co_filename}:{caller.f_lineno}: The program replaces "
                f"{module.__name__}.{self._contract.name}. An adapter stands in for that here, so the change would "
                "have no effect. Subclass it or call your version yourself."
            )
        vars(module)[self._contract.name] = value

    def __delete__(self, module: ModuleType) -> None:
        del vars(module)[self._contract.name]


def _asker() -> FrameType:
    """The frame that uses the attribute. The import system and `mock.patch` only act for another."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.endswith(("<frozen importlib._bootstrap>", _MOCK)):
        frame = frame.f_back
    return frame


def _is_program(namespace: dict[str, object]) -> bool:
    # Under `python -m`, only the spec has the module's real name.
    name = getattr(namespace.get("__spec__"), "name", None) or namespace.get("__name__", "")
    return str(name).partition(".")[0] not in _LIBRARIES
