"""Applies the edits of findings, and shows them as a patch."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from verl_compat.check.findings import Edit, Source
from verl_compat.check.output import shown
from verl_compat.config.display import printable, without_commands, without_secrets

_MOST_COMPARED = 200
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


class Patch(NamedTuple):
    text: bytes
    #: False if it has a secret or a control character in another form than the file has.
    applies: bool


class _Stretch(NamedTuple):
    """The old lines from ``start`` up to ``end`` became ``length`` new ones."""

    start: int
    end: int
    length: int


def rewritten(source: Source) -> str:
    return _applied(source.text, _edits(source), 0, len(source.text))


def _edits(source: Source) -> list[Edit]:
    # The findings of one statement, or of one YAML file, share their edits.
    groups = {id(finding.edits): finding.edits for finding in source.findings}
    return sorted((edit for group in groups.values() for edit in group), key=lambda edit: (edit.start, edit.end))


def _applied(text: str, edits: list[Edit], at: int, end: int) -> str:
    pieces = []
    for edit in edits:
        pieces += [text[at : edit.start], edit.text]
        at = max(at, edit.end)
    return "".join([*pieces, text[at:end]])


def encoded(source: Source, text: str) -> bytes:
    return text.encode(source.encoding, "surrogateescape")


def diff(source: Source) -> Patch:
    name = printable(shown(Path(os.path.realpath(source.path))))  # git follows no link
    old, new = _lines_of(source.text), _lines_of(rewritten(source))
    stretches = _stretches(source, old)
    if source.encoding == "utf-8-sig":
        old[0], new[0] = "\ufeff" + old[0], "\ufeff" + new[0]
    # With less context the patch may miss a line that cannot be shown. git needs one line of it.
    for context in (3, 1):
        lines = list(_hunks(old, new, stretches, context))
        safe = [_fit_to_show(line, is_python=source.path.suffix == ".py") for line in lines]
        if safe == lines:
            break
    ended = (line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in safe)
    text = "".join([f"--- {name}\n+++ {name}\n", *ended])
    return Patch(text.encode(source.encoding.removesuffix("-sig"), "surrogateescape"), applies=safe == lines)


def _fit_to_show(line: str, *, is_python: bool) -> str:
    escaped = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_secrets(line, is_python=is_python))
    return without_commands(escaped)


def _stretches(source: Source, lines: list[str]) -> list[_Stretch]:
    """The runs of lines that the edits touch. Each takes in the line of its end, so that it ends with a whole line."""
    starts = [0, *accumulate(map(len, lines))]
    runs: list[tuple[int, int, list[Edit]]] = []
    for edit in _edits(source):
        first, last = (min(bisect_right(starts, at), len(lines)) for at in (edit.start, edit.end))
        if runs and first <= runs[-1][1]:
            runs[-1][2].append(edit)
            runs[-1] = runs[-1][0], max(last, runs[-1][1]), runs[-1][2]
        else:
            runs.append((first - 1, last, [edit]))
    return [
        _Stretch(start, end, len(_lines_of(_applied(source.text, edits, starts[start], starts[end]))))
        for start, end, edits in runs
    ]


def _lines_of(text: str) -> list[str]:
    """As git splits them."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _hunks(old: list[str], new: list[str], stretches: Iterable[_Stretch], context: int) -> Iterator[str]:
    for hunk in _Hunks(_opcodes(old, new, stretches)).get_grouped_opcodes(context):
        yield f"@@ -{_range(hunk[0][1], hunk[-1][2])} +{_range(hunk[0][3], hunk[-1][4])} @@\n"
        for tag, start, end, new_start, new_end in hunk:
            yield from ((" " if tag == "equal" else "-") + line for line in old[start:end])
            yield from ("+" + line for line in new[new_start:new_end] if tag != "equal")


class _Hunks(SequenceMatcher[str]):
    """Uses difflib only to group known changes into hunks."""

    def __init__(self, opcodes: Iterable[tuple[str, int, int, int, int]]) -> None:
        self._joined: list[Any] = []
        for tag, start, end, new_start, new_end in opcodes:
            if self._joined and (self._joined[-1][0] == "equal") == (tag == "equal"):
                _, start, _, new_start, _ = self._joined.pop()
            if (start, new_start) != (end, new_end):
                self._joined.append((tag, start, end, new_start, new_end))

    def get_opcodes(self) -> list[Any]:
        return self._joined


def _opcodes(old: list[str], new: list[str], stretches: Iterable[_Stretch]) -> Iterator[tuple[str, int, int, int, int]]:
    at = new_at = 0
    for start, end, length in stretches:
        new_start = new_at + start - at
        yield "equal", at, start, new_at, new_start
        at, new_at = end, new_start + length
        if end - start > _MOST_COMPARED:
            yield "replace", start, end, new_start, new_at
            continue
        for tag, a, b, c, d in SequenceMatcher(None, old[start:end], new[new_start:new_at]).get_opcodes():
            yield tag, start + a, start + b, new_start + c, new_start + d
    yield "equal", at, len(old), new_at, len(new)


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"
