"""How each release uses its own classes: the attributes that it sets, and the methods that it calls.

``data/usage.txt`` has a line for each subject. After the subject come groups, with tabs between: a range of
releases and then the items that those releases have.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from verl_compat.catalog.releases import DATA, read_ranges


class Call(NamedTuple):
    """A place where verl calls a method, or hands it on."""

    #: ``Class.method`` for a call on ``self``, else empty.
    caller: str
    positional: int
    keywords: tuple[str, ...]


def constructed(class_path: str, release: str) -> frozenset[str]:
    """The attributes that this class's own ``__init__`` sets."""
    return _items(f"constructs {class_path}", release)


@cache
def attributes(class_path: str, release: str) -> frozenset[str]:
    """The attributes that any method of this class itself sets."""
    return constructed(class_path, release) | _items(f"sets {class_path}", release)


@cache
def rpcs(release: str) -> frozenset[str]:
    """The methods that some worker offers to its worker group."""
    return _items("rpcs", release)


def is_called_differently(method: str) -> bool:
    return f"calls {method}" in _lines()


@cache
def calls(method: str, release: str) -> list[Call]:
    """The calls of any method of this name. None are listed if all releases make the same ones."""
    return _calls(f"calls {method}", release)


def sent_to_workers(method: str, release: str) -> list[Call]:
    """Those of the calls that fit a method that one of verl's workers offers to its group."""
    return _calls(f"sends {method}", release)


def passed_to(registry: str, release: str) -> list[Call]:
    """How verl calls the functions that the decorator of this name registers, where it writes the arguments out."""
    return _calls(f"passes {registry}", release)


def unpacked(registry: str, release: str) -> int | None:
    """How many values verl takes from those functions."""
    return next(map(int, _items(f"unpacks {registry}", release)), None)


def is_consulted(package: str, release: str) -> bool:
    """Whether verl looks anything up in the registry of this package."""
    return package in _items("consults", release)


def row_fields(release: str) -> frozenset[str]:
    """What `RLHFDataset` puts into a row."""
    return _items("rows", release)


@cache
def _calls(subject: str, release: str) -> list[Call]:
    found = []
    for item in sorted(_items(subject, release)):
        caller, _, arguments = item[:-1].partition("(")
        count, *keywords = arguments.split(",")
        found.append(Call(caller, int(count), tuple(keywords)))
    return found


@cache
def _items(subject: str, release: str) -> frozenset[str]:
    groups = (group.partition(" ") for group in _lines().get(subject, "").split("\t") if group)
    return frozenset(item for ranges, _, items in groups if release in read_ranges(ranges) for item in items.split())


@cache
def _lines() -> dict[str, str]:
    return dict(line.partition("\t")[::2] for line in (DATA / "usage.txt").read_text("utf-8").splitlines())
