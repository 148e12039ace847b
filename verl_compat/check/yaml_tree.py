"""The keys of a YAML file, with their places. Aliases are not expanded, so no file can swell."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import yaml

from verl_compat.check.findings import UnreadableError
from verl_compat.config.yaml_file import LOADER, misprint, problem_of

MAX_DEPTH = 64


@dataclass(eq=False)
class Entry:
    """A key with its value, an item of a list (whose name is empty), or a whole document."""

    name: str
    parent: Entry | None
    #: Where the key begins, where the value begins, and where the value ends.
    start: int
    value_start: int = 0
    end: int = 0
    scalar: yaml.ScalarEvent | None = None
    children: list[Entry] = field(default_factory=list)
    is_mapping: bool = False
    #: It is written in braces or brackets, has an anchor, or is an alias. Lines cannot move in or out of it.
    is_rigid: bool = False
    #: What it stands for, if it is an alias.
    target: Entry | None = None

    @property
    def key(self) -> str:
        return ".".join(entry.name for entry in reversed(list(self.lineage()))).lstrip(".")

    def lineage(self) -> Iterator[Entry]:
        entry: Entry | None = self
        while entry is not None:
            yield entry
            entry = entry.parent

    def value(self, unknown: object) -> object:
        if self.scalar is None and not self.is_mapping and not self.target:
            items = [child.value(unknown) if child.scalar else unknown for child in self.children]
            return unknown if any("${" in str(item) for item in items) else items
        if self.scalar is None:
            return {} if self.is_mapping and not self.children else unknown
        return self.scalar.value if self.scalar.style else _plain_value(self.scalar.value)


def entries(text: str) -> list[Entry]:
    """Every entry of every document, in the order of the file."""
    bom = int(text.startswith("\ufeff"))
    lines = [bom, *(match.end() for match in re.finditer("\r\n|[\r\n\x85\u2028\u2029]", text)), len(text)]

    def offset(mark: Any) -> int:
        return min(lines[mark.line] + mark.column, len(text))

    found: list[Entry] = []
    open_entries: list[Entry] = []
    keyed: Entry | None = None
    anchors: dict[str | None, Entry] = {}
    names: set[tuple[Entry, str]] = set()
    for event in _events(text[bom:]):
        parent = open_entries[-1] if open_entries else None
        if isinstance(event, yaml.CollectionEndEvent):
            closed = open_entries.pop()
            is_flow = text[offset(event.start_mark) : offset(event.end_mark)] in ("]", "}")
            closed.end = offset(event.end_mark) if is_flow or not closed.children else closed.children[-1].end
        elif isinstance(event, yaml.NodeEvent):
            start = offset(event.start_mark)
            if keyed is None and parent and parent.is_mapping and isinstance(event, yaml.ScalarEvent):
                is_repeated = (parent, event.value) in names and event.value not in ("", "<<")
                if problem := misprint(event, True) or is_repeated * f"{event.value} is set twice in one section":
                    raise UnreadableError(problem, bisect_right(lines, start))
                names.add((parent, event.value))
                keyed = Entry(event.value, parent, start)
                continue
            entry, keyed = keyed or Entry("", parent, start), None
            entry.value_start, entry.end = start, offset(event.end_mark)
            entry.is_rigid = bool(event.anchor or getattr(event, "flow_style", False))
            if isinstance(event, yaml.AliasEvent):
                entry.target = anchors.get(event.anchor)
            elif event.anchor:
                anchors[event.anchor] = entry
            found.append(entry)
            if parent:
                parent.children.append(entry)
            if isinstance(event, yaml.ScalarEvent):
                entry.scalar = event
            elif isinstance(event, yaml.CollectionStartEvent):
                entry.is_mapping = isinstance(event, yaml.MappingStartEvent)
                open_entries.append(entry)
                if len(open_entries) > MAX_DEPTH:
                    raise UnreadableError(f"it is nested more than {MAX_DEPTH} deep")
    return found


def _events(text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, LOADER)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = (mark.line + 1, mark.column + 1) if mark else (1, 1)
        raise UnreadableError(f"it does not parse: {problem_of(error, text)}", *place) from None
    except (yaml.YAMLError, UnicodeError):
        raise UnreadableError("it holds characters that YAML forbids. Save it as UTF-8") from None


@cache
def _plain_value(text: str) -> object:
    if not re.fullmatch(r"[\w.+~-]{0,40}", text):
        return text
    try:
        value = yaml.load(text, LOADER)
    except (yaml.YAMLError, ValueError):
        return text
    return value if isinstance(value, int | float) or text.lower() in ("", "~", "null") else text
