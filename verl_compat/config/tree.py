"""Between nested settings and a flat dict of dotted keys."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from verl_compat.catalog import config_keys
from verl_compat.config.display import printable
from verl_compat.errors import ConfigError

MAX_DEPTH = 32
MAX_VALUES = 100_000

Flat = dict[str, Any]
# Stands in for a dot that is part of a name, as in an environment variable or a metric.
_DOT = "\N{ONE DOT LEADER}"

_SCALARS = {str, int, float, bool, type(None)}


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An override that is no single value: a sweep, or the deletion of a key."""

    text: str
    deletes: bool = False
    choices: tuple[object, ...] = ()

    def __repr__(self) -> str:
        return "(deleted)" if self.deletes else self.text


def lineage(key: str) -> Iterator[str]:
    """``key``, then each section around it, innermost first."""
    while key:
        yield key
        key = key.rpartition(".")[0]


def sections_of(keys: Iterable[str]) -> frozenset[str]:
    return frozenset(name for section in {key.rpartition(".")[0] for key in keys} for name in lineage(section))


def is_omegaconf(value: object) -> bool:
    # The command line is quicker without OmegaConf, and nobody holds one of its objects before importing it.
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and omegaconf.OmegaConf.is_config(value)


def flatten(settings: object) -> Flat:
    """A copy of a dict, DictConfig or dataclass that shares no container with it."""
    tree = _Copier().copy(settings, "", 0)
    if not isinstance(tree, dict):
        raise ConfigError(f"A config is a mapping or a dataclass, not {type(settings).__name__}.")
    flat: Flat = {}
    for key, value in leaves(tree):
        if key in flat and flat[key] != value:
            raise ConfigError(printable(f"{key} is set twice, to different values."))
        flat[key] = value
    for outer, key in overlaps(flat):
        if flat.get(outer) not in (None, {}):
            raise ConfigError(printable(f"{outer} is set twice: to a value, and as the section of {key}."))
        flat.pop(outer, None)
    return without_empty_sections(flat)


def overlaps(flat: Flat) -> list[tuple[str, str]]:
    """Each key that holds a value and is the section of another key too, with that key. A list may have items."""
    holders = sections_of(flat) & flat.keys()
    pairs = ((outer, key) for key in flat if holders for outer in lineage(key) if outer != key and outer in holders)
    return [(outer, key) for outer, key in pairs if not isinstance(flat[outer], list)]


def without_empty_sections(flat: Flat) -> Flat:
    """A section that is null or `{}` says nothing, and must not wipe out verl's defaults."""
    return {key: value for key, value in flat.items() if not _is_empty_section(key, value)}


def leaves(tree: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """The dotted keys of plain nested dicts. Names with dots are paths only in verl's own sections."""
    for name, value in tree.items():
        if not isinstance(name, str):
            raise ConfigError(printable(f"The key {prefix}{name} is of type {type(name).__name__}. Put it in quotes."))
        is_path = prefix + name.partition(".")[0] in config_keys.sections()
        key = prefix + (name if is_path else name.replace(".", _DOT))
        if key.count(".") > MAX_DEPTH:
            raise ConfigError(printable(f"The config is nested more than {MAX_DEPTH} deep at {key:.100}."))
        is_known = key in config_keys.sections()
        if isinstance(value, dict) and value and (is_known or all(isinstance(n, str) and n for n in value)):
            yield from leaves(value, f"{key}.")
        else:
            yield key, value


def nest(flat: Mapping[str, Any], tree: dict[str, Any] | None = None) -> dict[str, Any]:
    """``flat`` as nested dicts, written over ``tree`` if there is one."""
    tree = {} if tree is None else tree
    for key, value in flat.items():
        *sections, name = names_in(key)
        node: Any = tree
        for section, inner in zip(sections, [*sections, name][1:], strict=True):
            place = _place(node, section, key)
            if not isinstance(node[place], dict) and not (isinstance(node[place], list) and is_index(inner)):
                node[place] = {}
            node = node[place]
        place = _place(node, name, key)
        if value != {} or not isinstance(node[place], dict):
            node[place] = value if type(value) in _SCALARS else _Copier().copy(value, key, 0)
    return tree


def names_in(key: str) -> list[str]:
    """The names that lead to ``key``, as the user wrote them."""
    return [part.replace(_DOT, ".") for part in key.split(".")] if _DOT in key else key.split(".")


def is_index(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def _place(node: dict[str, Any] | list[Any], name: str, key: str) -> Any:
    """Where ``node`` holds ``name``. A dict gets the key if it lacks it, and a list must have the item."""
    if isinstance(node, dict):
        node.setdefault(name, None)
        return name
    if not -len(node) <= int(name) < len(node):
        raise ConfigError(f"{key} names item {name} of a list that has {len(node)}. The first is item 0.")
    return int(name)


def _is_empty_section(key: str, value: object) -> bool:
    if value is not None and value != {}:
        return False
    defaults = config_keys.all_defaults(key)
    if value in defaults:
        return False
    return key in config_keys.sections() or (value is None and {} in defaults)


class _Copier:
    """Counts as it copies, because shared or cyclic references can stand for a tree of any size."""

    def __init__(self) -> None:
        self.left = MAX_VALUES

    def copy(self, value: object, key: str, depth: int) -> object:
        self.left -= 1
        if self.left < 0:
            raise ConfigError(f"The config holds more than {MAX_VALUES:,} values.")
        if depth > MAX_DEPTH:
            raise ConfigError(printable(f"The config is nested more than {MAX_DEPTH} deep at {key.lstrip('.')}."))
        if is_omegaconf(value):
            value = sys.modules["omegaconf"].OmegaConf.to_container(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type | Opaque):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif isinstance(value, SimpleNamespace):
            value = vars(value)
        elif type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()  # A scalar gives Python's own number, bool or string.
        if isinstance(value, Mapping):
            return {name: self.copy(item, f"{key}.{name}", depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, key, depth + 1) for item in value]
        return value
