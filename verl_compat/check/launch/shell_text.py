"""Text as the shell puts it together, which remembers where each stretch of it was written."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

#: Stand for text that is known only when the script runs: the caller's own arguments, and anything else.
#: A file that holds the second is never read, and the first is a control character.
PASSED, UNSEEN = "\1", "\0"


class Piece(NamedTuple):
    text: str
    #: Where a finding about it belongs. Negative in a script that the checked one starts, which has its own check.
    start: int
    #: The file has it there letter for letter, so it can be edited.
    is_in_place: bool = False
    #: Neither the environment nor the way through the script can change it.
    is_fixed: bool = True
    #: Where the statement that it was written in begins.
    statement: int = -1

    def cut(self, start: int, end: int) -> Piece:
        return Piece(self.text[start:end], self.start + start * self.is_in_place, *self[2:])


class Text:
    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = tuple(pieces)
        self.text = "".join(piece.text for piece in self.pieces)
        self._starts = [0, *accumulate(len(piece.text) for piece in self.pieces)]

    def cut(self, start: int, end: int) -> list[Piece]:
        found = []
        for place in range(bisect_right(self._starts, start) - 1, len(self.pieces)):
            offset = self._starts[place]
            if max(offset, start) >= end:
                break
            found.append(self.pieces[place].cut(max(start - offset, 0), end - offset))
        return found

    def span(self, start: int, end: int) -> tuple[int, int] | None:
        """Where the file has this stretch, if it has it in one piece."""
        pieces = [piece for piece in self.cut(start, end) if piece.text]
        return (pieces[0].start, pieces[0].start + end - start) if len(pieces) == 1 and pieces[0].is_in_place else None


class Word(NamedTuple):
    """An argument as a program gets it. The file can take other words from ``start`` to ``end``, unless they meet."""

    start: int
    end: int
    text: str
    pieces: tuple[Piece, ...] = ()

    @classmethod
    def of(cls, pieces: Sequence[Piece], span: tuple[int, int] | None = None) -> Word:
        first = next((piece.start for piece in pieces if piece.text), -1)
        return cls(*(span or (first, first)), "".join(piece.text for piece in pieces), tuple(pieces))


def is_known(text: str) -> bool:
    return PASSED not in text and UNSEEN not in text


def joined(words: Iterable[Word]) -> list[Piece]:
    """The words with spaces between."""
    return [piece for word in words for piece in (Piece(" ", -1), *word.pieces)][1:]
