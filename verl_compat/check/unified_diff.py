"""A unified diff of two texts that differ only in known places. To search whole files for them takes square time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

_MOST_COMPARED = 200


class Stretch(NamedTuple):
    """The old lines from ``start`` up to ``end`` became ``length`` new ones."""

    start: int
    end: int
    length: int


def lines_of(text: str) -> list[str]:
    """As git splits them."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def unified(old: list[str], new: list[str], stretches: Iterable[Stretch], name: str) -> Iterator[str]:
    yield from (f"--- {name}\n", f"+++ {name}\n")
    for hunk in _Told(_opcodes(old, new, stretches)).get_grouped_opcodes():
        yield f"@@ -{_range(hunk[0][1], hunk[-1][2])} +{_range(hunk[0][3], hunk[-1][4])} @@\n"
        for tag, start, end, new_start, new_end in hunk:
            yield from ((" " if tag == "equal" else "-") + line for line in old[start:end])
            yield from ("+" + line for line in new[new_start:new_end] if tag != "equal")


class _Told(SequenceMatcher[str]):
    """Lends us difflib's grouping into hunks."""

    def __init__(self, opcodes: Iterable[tuple[str, int, int, int, int]]) -> None:
        self._joined: list[Any] = []
        for tag, start, end, new_start, new_end in opcodes:
            if self._joined and (self._joined[-1][0] == "equal") == (tag == "equal"):
                _, start, _, new_start, _ = self._joined.pop()
            if (start, new_start) != (end, new_end):
                self._joined.append((tag, start, end, new_start, new_end))

    def get_opcodes(self) -> list[Any]:
        return self._joined


def _opcodes(old: list[str], new: list[str], stretches: Iterable[Stretch]) -> Iterator[tuple[str, int, int, int, int]]:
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
