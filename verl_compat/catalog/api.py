"""Looks names up in one verl, be it a catalogued release or the installed source.

A path is ``verl.a.b``, ``verl.a.b:Name`` or ``verl.a.b:Class.member``.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple, Protocol

_Parameter = inspect.Parameter
_CLASS_KINDS = ("class", "dataclass", "actor")


class Modules(Protocol):
    def has_module(self, module: str) -> bool: ...

    def names(self, module: str) -> Mapping[str, str]: ...


class Symbol(NamedTuple):
    """Where something is defined, and its spec (see ``verl_compat.catalog.source``)."""

    path: str
    spec: str

    @property
    def kind(self) -> str:
        """module, def, class, dataclass, actor, field, property, value or foreign."""
        return self.spec.partition("(")[0].split()[-1]

    @property
    def is_class(self) -> bool:
        return self.kind in _CLASS_KINDS

    @property
    def bases(self) -> list[str]:
        """Paths for verl's classes, bare names for those of other packages."""
        inside = self.spec.partition("(")[2][:-1]
        return inside.split(", ") if self.is_class and inside else []


class Api:
    def __init__(self, modules: Modules) -> None:
        self.modules = modules

    def find(self, path: str) -> Symbol | None:
        """What ``path`` gives, through re-exports and inheritance; None if it gives nothing."""
        return self._find(path, frozenset())

    def ancestry(self, symbol: Symbol) -> Iterator[Symbol]:
        """A class and then its bases, depth first. Bases from other packages come as ``foreign``."""
        yield symbol
        for base in symbol.bases:
            found = self.find(base) if ":" in base else None
            if found is None or found == symbol:
                yield Symbol(base, "foreign")
            else:
                yield from self.ancestry(found)

    def signature(self, path: str) -> inspect.Signature | None:
        """The parameters of a function, or of a class's written constructor without ``self``."""
        symbol = self.find(path)
        if symbol and symbol.is_class:
            constructor = self.signature(f"{symbol.path}.__init__")
            return constructor and constructor.replace(parameters=list(constructor.parameters.values())[1:])
        return _parse_signature(symbol.spec) if symbol and symbol.kind == "def" else None

    def _find(self, path: str, followed: frozenset[str]) -> Symbol | None:
        module, _, qualified = path.partition(":")
        if path in followed or not self.modules.has_module(module):
            return None
        if not qualified:
            return Symbol(module, "module")
        name, _, member = qualified.partition(".")
        spec = self.modules.names(module).get(name)
        if spec is None or spec.startswith("= "):
            owner = self._find(spec[2:] if spec else f"{module}.{name}", followed | {path})
        else:
            owner = Symbol(f"{module}:{name}", spec)
        if owner is None or not member:
            return owner
        if owner.kind == "module":
            return self._find(f"{owner.path}:{member}", followed | {path})
        for ancestor in self.ancestry(owner):
            home, _, class_name = ancestor.path.partition(":")
            if ancestor.is_class and (spec := self.modules.names(home).get(f"{class_name}.{member}")):
                return Symbol(f"{ancestor.path}.{member}", spec)
        return None


@cache
def _parse_signature(spec: str) -> inspect.Signature:
    function = ast.parse(f"def _{spec[spec.index('(') :]}: ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    arguments = function.args
    positional: list[tuple[ast.arg, inspect._ParameterKind]] = [
        *((name, _Parameter.POSITIONAL_ONLY) for name in arguments.posonlyargs),
        *((name, _Parameter.POSITIONAL_OR_KEYWORD) for name in arguments.args),
    ]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    rows = [
        *((name, kind, default) for (name, kind), default in zip(positional, defaults, strict=True)),
        (arguments.vararg, _Parameter.VAR_POSITIONAL, None),
        *(
            (name, _Parameter.KEYWORD_ONLY, default)
            for name, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        ),
        (arguments.kwarg, _Parameter.VAR_KEYWORD, None),
    ]
    return inspect.Signature(
        [
            _Parameter(name.arg, kind, default=ast.literal_eval(default) if default else _Parameter.empty)
            for name, kind, default in rows
            if name
        ]
    )
