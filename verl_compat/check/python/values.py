"""What an expression stands for on each release, as far as the checker can tell."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from verl_compat.catalog import usage
from verl_compat.catalog.api import Symbol
from verl_compat.catalog.stored import api
from verl_compat.check.findings import Releases

Function = ast.FunctionDef | ast.AsyncFunctionDef
#: By release. A release that is left out has something unknown. Shared, so never changed in place.
Values = dict[str, Any]
NOTHING: Values = {}
_MOST_BASES = 32


class Named(NamedTuple):
    """A module, class, function or member of verl, and the path by which the code reached it."""

    path: str
    symbol: Symbol
    is_class: bool
    is_module: bool
    #: A method that gets its first argument from an instance.
    bound: bool = False


class Instance(NamedTuple):
    of: Named | OwnClass
    #: What ``super()`` gives.
    bases_only: bool = False


class Remote(NamedTuple):
    """The ``.remote`` of an actor class."""

    of: Named


class Ours(NamedTuple):
    """verl_compat itself, or something in it."""

    name: str = ""


class Known(NamedTuple):
    """A plain value. It is ``by_release`` if the release decides it, and only then does it rule out a branch."""

    value: object
    by_release: bool = False
    #: It is the default of a config key that the release lacks, which says nothing of the code that it goes into.
    is_default: bool = False
    #: The path of verl's whose import failed, if a handler left this value in its place.
    failed_import: str = ""


#: The release decides it, in a way that the checker does not follow. Code that depends on it is not judged.
OPAQUE = Known(..., by_release=True)


class Returned(NamedTuple):
    """What a call into verl returned: to the function at this path, or to the worker method of this name."""

    origin: str
    call: ast.Call


class OwnModule(NamedTuple):
    """Another file of the project."""

    path: Path


class Key(NamedTuple):
    """A node of verl's config. Empty for the root."""

    name: str


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    names: dict[str, Values] = field(default_factory=dict)
    is_class: bool = False

    def get(self, name: str) -> Values:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            scope = scope.parent
        return NOTHING


@dataclass(eq=False)
class OwnFunction:
    """A function of the checked file. Its body is read after the code around it, or when its result is needed."""

    node: Function
    scope: Scope
    live: Releases
    #: The outermost function or class around it, whose callers decide where it runs.
    owner: str
    method_of: OwnClass | None = None
    is_read: bool = False
    returns: list[tuple[Releases, Values]] = field(default_factory=list)


@dataclass(eq=False)
class OwnClass:
    """A class of the project."""

    node: ast.ClassDef
    bases: list[Values]
    members: Scope
    live: Releases
    #: What its methods store on ``self``.
    attributes: dict[str, Values] = field(default_factory=dict)
    stored_on: dict[str, Releases] = field(default_factory=dict)
    #: The methods that went through an attribute before it was stored.
    early_readers: dict[str, set[OwnFunction]] = field(default_factory=dict)
    #: The methods whose inherited version it calls.
    super_calls: set[str] = field(default_factory=set)
    #: What its file gives to its own classes, and looks up on them.
    file_members: set[str] = field(default_factory=set)
    file_lookups: set[str] = field(default_factory=set)
    #: The parameters of its constructor, if that hands all other keywords on to the base's.
    keeps: set[str] | None = None
    _lineages: dict[str, list[OwnClass | Named | None]] = field(default_factory=dict)

    def lineage(self, release: str) -> list[OwnClass | Named | None]:
        """Itself and its bases, down to verl's. None stands for a class from elsewhere."""
        if release in self._lineages:
            return self._lineages[release]
        found: dict[OwnClass | Named | None, None] = {}
        stack: list[Any] = [self]
        while stack and len(found) < _MOST_BASES:
            thing = stack.pop()
            is_class = isinstance(thing, OwnClass) or (isinstance(thing, Named) and thing.is_class)
            if isinstance(thing, OwnClass) and thing not in found:
                stack += [base.get(release) for base in reversed(thing.bases)]
            found[thing if is_class else None] = None
        return self._lineages.setdefault(release, [*found, None] if stack else list(found))

    def own_bases(self, release: str) -> Iterator[OwnClass]:
        """Itself and those of its bases that the project defines."""
        return (base for base in self.lineage(release) if isinstance(base, OwnClass))

    def verl_bases(self, release: str) -> Iterator[Named]:
        return (base for base in self.lineage(release) if isinstance(base, Named))


@cache
def named(path: str, release: str) -> Named | None:
    """What ``path`` gives, counting the attributes that a class sets on its instances."""
    owner, _, name = path.rpartition(".")
    if ":" in owner and (holder := named(owner, release)) and holder.is_class:
        symbol = _member(holder.symbol, name, release)
    else:
        symbol = api(release).find(path)
    return symbol and Named(path, symbol, symbol.is_class, symbol.spec == "module")


def _member(owner: Symbol, name: str, release: str) -> Symbol | None:
    classes = _classes(owner, release)
    for path, prefix, specs in classes:
        if spec := specs.get(prefix + name):
            return Symbol(f"{path}.{name}", spec)
    for path, _, _ in classes:
        if name in usage.attributes(path, release):
            return Symbol(f"{path}.{name}", "value")
    return None


@cache
def _classes(owner: Symbol, release: str) -> list[tuple[str, str, Mapping[str, str]]]:
    """The path of the class and of each base in verl, how its members begin, and the names of its module."""
    paths = (ancestor.path.partition(":") for ancestor in ancestry(owner, release) if ancestor.spec != "foreign")
    return [(f"{module}:{name}", f"{name}.", api(release).modules.names(module)) for module, _, name in paths]


def own_members(class_path: str, release: str) -> Iterator[tuple[str, str]]:
    """The names and specs of what a class's body defines."""
    module, _, name = class_path.partition(":")
    prefix = f"{name}."
    specs = api(release).modules.names(module)
    return ((key[len(prefix) :], specs[key]) for key in specs if key.startswith(prefix))


@cache
def ancestry(symbol: Symbol, release: str) -> list[Symbol]:
    return list(api(release).ancestry(symbol))


def one_of(values: Values) -> object:
    """What it is on one release, for questions that all releases answer alike."""
    return values[min(values)] if values else None


def child(parent: Named, name: str) -> str:
    return f"{parent.symbol.path}:{name}" if parent.is_module else f"{parent.path}.{name}"


def last_name(node: ast.expr) -> str:
    """``c`` of ``a.b.c`` or of ``a.b.c()``."""
    if type(node) is ast.Call:
        node = node.func
    return node.attr if type(node) is ast.Attribute else node.id if type(node) is ast.Name else ""


def text_of(node: ast.expr | None) -> str:
    return node.value if type(node) is ast.Constant and type(node.value) is str else ""
