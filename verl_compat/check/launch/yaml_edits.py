"""Moves the lines of YAML keys to their new sections, with their comments, and leaves all others alone."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from verl_compat.check.findings import Edit, Source
from verl_compat.check.launch.keys import CORRECTION_KEYS, Rewrite, Setting
from verl_compat.check.yaml_tree import Entry
from verl_compat.config.schema import Schema

#: New sections by name, down to the lines of each key.
_Tree = dict[str, Any]


class Moves(tuple[Edit, ...]):
    """The edits of one config in a file. They share new sections, so they are planned together."""

    #: The key of the config in its file, and where Hydra puts it.
    root: str
    prefix: str
    schema: Schema
    #: Makes new ones for the findings that still have these.
    plan_again: Callable[[], None]


def add_edits(
    source: Source,
    root: Entry,
    rewrites: dict[Entry, tuple[Setting, Rewrite]],
    prefix: str = "",
    consistent: Callable[[dict[Setting, Rewrite]], dict[Setting, Rewrite]] = lambda rewrites: rewrites,
) -> None:
    """``prefix`` is where Hydra puts the file. ``consistent`` drops the rewrites that need one that is missing."""
    mover = _Mover(source, root, prefix)
    possible = {setting: new for entry, (setting, new) in rewrites.items() if mover.plan(entry, setting, new)}
    if len(possible) < len(rewrites):
        if any(setting.key.startswith(CORRECTION_KEYS) and setting not in possible for setting, _ in rewrites.values()):
            possible = {
                setting: new for setting, new in possible.items() if not setting.key.startswith(CORRECTION_KEYS)
            }
        possible = consistent(possible)
        rest = {entry: new for entry, new in rewrites.items() if new[0] in possible}
        return add_edits(source, root, rest, prefix, consistent)
    findings = [finding for rewrite in possible.values() for finding in rewrite.findings]

    def plan_again() -> None:
        rest = consistent({setting: new for setting, new in possible.items() if all(f.edits for f in new.findings)})
        for finding in findings:
            finding.edits = ()
        add_edits(source, root, {entry: new for entry, new in rewrites.items() if new[0] in rest}, prefix, consistent)

    edits = Moves(mover.edits())
    edits.root, edits.prefix, edits.plan_again = root.key, prefix, plan_again
    for rewrite in possible.values():
        edits.schema = rewrite.schema
    for finding in findings:
        finding.edits = edits
    return None


class _Mover:
    def __init__(self, source: Source, root: Entry, prefix: str) -> None:
        self.source = source
        self.prefix = prefix
        self.root = root
        self.in_place: list[Edit] = []
        self.removed: set[Entry] = set()
        self.added: dict[Entry, _Tree] = {}
        self._children: dict[Entry, dict[str, Entry]] = {}

    def plan(self, entry: Entry, old: Setting, rewrite: Rewrite) -> bool:
        """Notes the edits for one key. False if it cannot be done by whole lines."""
        text = self.source.text
        values = [self._spelled(entry, old.value, value) for _, _, value in rewrite.settings]
        outer = list(entry.lineage())[1:]
        if None in values or "." in entry.name or not text.startswith(entry.name, entry.start):
            return False
        if any(re.match(r"(!\S+\s+)?&", text[section.value_start : section.value_start + 80]) for section in outer):
            return False  # other places share this section
        if self.prefix + entry.key[len(self.root.key) :].lstrip(".") != old.key:
            return False  # it is written elsewhere, and gets here by an alias
        if not all(key.startswith(self.prefix) for _, key, _ in rewrite.settings):
            return False
        new = [(key, value) for (_, key, _), value in zip(rewrite.settings, values, strict=True) if value is not None]
        homes = [self._home(key) for key, _ in new]
        if len(new) == 1 and (
            new[0][0] == old.key or (homes[0] and homes[0][0] is entry.parent and len(homes[0][1]) == 1)
        ):
            name = new[0][0].rpartition(".")[2]
            self.in_place += [
                Edit(entry.start, entry.start + len(entry.name), name),
                Edit(entry.value_start, entry.end, new[0][1]),
            ]
            return True
        stays = any(key == old.key for key, _ in new)
        moves = [(home, value) for home, (key, value) in zip(homes, new, strict=True) if key != old.key]
        if any(home is None for home, _ in moves) or not self._is_movable(entry) or "${." in str(old.value):
            return False
        for home, value in moves:
            assert home is not None
            section, (*names, name) = home
            tree = self.added.setdefault(section, {})
            for inner in names:
                if not isinstance(tree := tree.setdefault(inner, {}), dict):
                    return False  # another key's new name is the section of this one's
            tree[name] = self._lines(entry, name, value)
        self.removed |= set() if stays else {entry}
        return True

    def edits(self) -> list[Edit]:
        source = self.source
        edits = list(self.in_place)
        gaining = {outer for section in self.added for outer in section.lineage()}
        # A section that is left empty would be a null, which wipes out verl's defaults for it.
        self._remove_empty(self.root, gaining, edits)
        for section, tree in sorted(self.added.items(), key=lambda item: -len(list(item[0].lineage()))):
            first = section.children[0]
            indent = self._column(first)
            lines = self._rendered(tree, indent, self._step())
            at = self._line_span(section.end - 1, section.end)[1]
            is_open = at == len(source.text) and not source.text.endswith(("\n", "\r"))
            is_open = is_open and not any(edit.end == at and edit.start < at and not edit.text for edit in edits)
            joined = source.newline.join(lines)
            edits.append(Edit(at, at, source.newline + joined if is_open else joined + source.newline))
        return edits

    def _remove_empty(self, entry: Entry, gaining: set[Entry], edits: list[Edit]) -> bool:
        if entry in self.removed:
            edits.append(Edit(self._with_comments(entry), self._line_span(entry.start, entry.end)[1], ""))
            return True
        gone = [self._remove_empty(child, gaining, edits) for child in entry.children if entry.is_mapping]
        if not gone or not all(gone) or entry in gaining or entry is self.root:
            return False
        start, end = self._line_span(entry.start, entry.start + 1)
        comment = re.search(r"#.*", self.source.text[start:end], re.DOTALL)
        edits.append(Edit(start, end, " " * self._column(entry) + comment[0] if comment else ""))
        return True

    def _home(self, key: str) -> tuple[Entry, list[str]] | None:
        """The innermost section of ``key`` that the file has, and the names below that."""
        section, names = self.root, key.removeprefix(self.prefix).split(".")
        while True:
            if section not in self._children:
                self._children[section] = {child.name: child for child in section.children}
            children = self._children[section]
            if not section.is_mapping or section.is_rigid or "<<" in children:
                return None
            if names[0] not in children:
                return section, names
            if len(names) == 1:
                return None
            section, names = children[names[0]], names[1:]

    def _is_movable(self, entry: Entry) -> bool:
        start = self._line_span(entry.start, entry.end)[0]
        has_anchors = re.search(r"(^|\s)[&*]\w", self.source.text[entry.value_start : entry.end])
        outer = list(entry.lineage())[1:]
        return not (self.source.text[start : entry.start].strip() or has_anchors or any(e.is_rigid for e in outer))

    def _spelled(self, entry: Entry, old: object, new: object) -> str | None:
        written = self.source.text[entry.value_start : entry.end]
        if new == old:
            return written
        if entry.is_rigid or not written or "\n" in written:
            return None
        is_plain = isinstance(new, str) and re.fullmatch(
            r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z_]\w*|\$\{[\w.]+\}", new, re.I
        )
        return str(new) if is_plain else json.dumps(new)

    def _lines(self, entry: Entry, name: str, value: str) -> list[str]:
        """The lines of ``entry`` under another name, without its indentation."""
        text = self.source.text
        end = self._line_span(entry.start, entry.end)[1]
        between = text[entry.start + len(entry.name) : entry.value_start]
        whole = text[self._with_comments(entry) : entry.start] + name + between + value + text[entry.end : end]
        indent = " " * self._column(entry)
        return [line.removeprefix(indent) for line in re.split(r"\r\n?|\n", whole.rstrip("\r\n"))]

    def _rendered(self, tree: _Tree, indent: int, step: int) -> list[str]:
        lines = []
        for name, inside in tree.items():
            if isinstance(inside, dict):
                lines += [f"{' ' * indent}{name}:", *self._rendered(inside, indent + step, step)]
            else:
                lines += [line and " " * indent + line for line in inside]
        return lines

    def _with_comments(self, entry: Entry) -> int:
        """Where the comment lines just above ``entry`` begin. Those above the first key are the file's header."""
        source = self.source
        number = source.line_at(entry.start)
        is_first = entry.parent is self.root and entry is self.root.children[0]
        while not is_first and number > 1 and source.line(number - 1).startswith(" " * self._column(entry) + "#"):
            number -= 1
        return source.line_starts[number - 1]

    def _line_span(self, start: int, end: int) -> tuple[int, int]:
        source = self.source
        last = source.line_at(max(start, end - 1))
        return source.line_starts[source.line_at(start) - 1], source.line_starts[last - 1] + len(source.line(last))

    def _column(self, entry: Entry) -> int:
        start = self._line_span(entry.start, entry.start)[0]
        return len(self.source.text[start : entry.start].lstrip("\ufeff"))

    def _step(self) -> int:
        nested = (child for child in self.root.children if child.is_mapping and child.children and not child.is_rigid)
        return next((self._column(child.children[0]) - self._column(child) for child in nested), 2)
