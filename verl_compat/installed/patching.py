"""The one way to change verl: a function that names its target, and has its reason as its docstring.

    @patch("verl.utils.tracking:Tracking.log", when=traits.V1_TRAINER)
    def count_logs(counter, log, *args, **options):
        '''Why verl's own method will not do.'''
        counter.update(["log"])
        return log(*args, **options)

    count_logs.apply(counter)           # in this process
    count_logs.on(tracker, counter)     # on one living object

The function gets what `apply` was given, then verl's own function, then the arguments of the call. A method comes
bound, so its object is `log.__self__`. Both return the undo, which is also a context manager. No patch travels
in a pickle, so apply a patch in the process that needs it, or use `around`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType

import wrapt

from verl_compat.installed.protocols import Original

_ABSENT = object()


@dataclass(frozen=True)
class Patch:
    function: Callable[..., object]
    #: `module:function` or `module:Class.method`.
    target: str
    #: A trait, or `~trait`. The patch does nothing on a verl for which it is false.
    when: object
    #: Leave a function as it is in the other modules that have it.
    only_there: bool = False

    def apply(self, *given: object) -> ExitStack:
        """A function is also replaced in each module that has imported it by name."""
        if not self.when:
            return ExitStack()
        module, _, path = self.target.partition(":")
        owner, _, _ = wrapt.resolve_path(import_module(module), path)
        return self.on(owner, *given)

    def on(self, owner: object, *given: object, name: str = "") -> ExitStack:
        """For an object, a subclass or a module that has the target under the same name, or under `name`.

        Applying a patch again only changes what it was given, and the first undo takes it away.
        """
        undo, name = ExitStack(), name or self.target.rpartition(":")[2].rpartition(".")[2]
        if not self.when:
            return undo
        own = vars(owner).get(name, _ABSENT)
        if earlier := self._find(own):
            earlier.given = given
            return undo
        original = wrapt.resolve_path(owner, name)[2]
        call = _Call(self, given)
        kind = _Importable if isinstance(owner, ModuleType) else wrapt.FunctionWrapper
        wrapper = kind(original, call, enabled=lambda: call.is_on)
        undo.callback(setattr, call, "is_on", False)
        everywhere = isinstance(owner, ModuleType) and not self.only_there
        for place in _importers(name, original) if everywhere else [owner]:
            setattr(place, name, wrapper)
            undo.callback(_restore, place, name, wrapper, own)
        return undo

    def around(self, original: Original, *given: object) -> Original:
        """The patched function, with no undo, for an attribute of an object that Ray may pickle."""
        return partial(self.function, *given, original) if self.when else original

    def _find(self, function: object) -> _Call | None:
        while isinstance(function, wrapt.FunctionWrapper):
            call = function._self_wrapper
            if isinstance(call, _Call) and call.patch is self and call.is_on:
                return call
            function = function.__wrapped__
        return None


def patch(target: str, *, when: object = True, only_there: bool = False) -> Callable[[Callable[..., object]], Patch]:
    return partial(Patch, target=target, when=when, only_there=only_there)


class _Importable(wrapt.FunctionWrapper):  # type: ignore[type-arg]  # It is generic only in its stubs.
    """Ray pickles an actor's class with the functions that it calls. A patched one must still go by its name."""

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[[str], object], tuple[str]]:
        return resolve_name, (f"{self.__wrapped__.__module__}:{self.__wrapped__.__qualname__}",)


@dataclass
class _Call:
    patch: Patch
    given: tuple[object, ...]
    #: False after the undo, for a wrapper that lies under a later one or that someone still holds.
    is_on: bool = True

    def __call__(
        self, wrapped: Original, instance: object, args: tuple[object, ...], options: dict[str, object]
    ) -> object:
        return self.patch.function(*self.given, wrapped, *args, **options)


def _importers(name: str, function: object) -> list[ModuleType]:
    return [module for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get(name) is function]


def _restore(owner: object, name: str, wrapper: object, own: object) -> None:
    if vars(owner).get(name) is not wrapper:
        return
    if own is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, own)
