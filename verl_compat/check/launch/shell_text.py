"""Text as the shell puts it together, which remembers where each stretch of it was written."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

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


# What the grammar refuses although bash takes it, and what a CI service fills in first. None of it can be worked out.
_MASKED = re.compile(r"\$\{\{.*?\}\}|\$\(\((?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*\)\)|\$\[[^]\n]+\]")
_DEFAULT = re.compile(r"""(\$\{\w+:?[-=])((?:[^{}$\n]|\$\w)*)\}""")


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(text: str) -> Node:
    """Letters that take more than a byte are masked, so take the text of a node from ``text``."""
    text = _MASKED.sub(lambda match: "${" + "_" * (len(match[0]) - 3) + "}", text.replace("\ufeff", " "))
    text = _DEFAULT.sub(lambda match: match[1] + re.sub(r"[][]", "_", match[2]) + "}", text)
    text = re.sub(r"\\(?=\s*\Z)", " ", text)
    # The grammar drops an escaped space at either end of a word.
    text = re.sub(r"\\[\\ ]", r"\\_", text)
    return _parser().parse(re.sub(r"[^\t\n\r -~]", "_", text).encode() + b"\n").root_node


def faults(node: Node) -> Iterator[Node]:
    """The places that did not parse."""
    stack = [node] if node.has_error else []
    while stack:
        node = stack.pop()
        if node.is_error or node.is_missing:
            yield node
        else:
            stack += [child for child in reversed(node.children) if child.has_error]


_MOST_READINGS = 48
_PATIENCE = 3


class Branches:
    def __init__(self) -> None:
        self._taken: Counter[tuple[Hashable, int]] = Counter()
        #: The branches that have been taken, and all those inside them too.
        self._done: set[tuple[Hashable, int]] = set()
        self._ends: set[tuple[Hashable, int]] = set()
        self._is_complete = True

    def read_all(self, read: Callable[[], object]) -> None:
        idle = 0
        for _ in range(_MOST_READINGS):
            before, self._is_complete = len(self._taken), True
            read()
            idle = idle + 1 if len(self._taken) == before else 0
            if self._is_complete or idle == _PATIENCE:
                break

    def take(self, place: Hashable, count: int, possible: Sequence[int], enter: Callable[[int], bool]) -> None:
        """Enters one of the ``count`` branches at ``place``. Earlier choices have left only those ``possible``.

        ``enter`` says whether the branch ends the script, and so hides all that follows.
        """
        branch = min(((place, n) for n in possible), key=lambda b: (b in self._ends, b in self._done, self._taken[b]))
        self._taken[branch] += 1
        outside, self._is_complete = self._is_complete, True
        ends = enter(branch[1])
        if self._is_complete:
            self._done.add(branch)
            self._ends |= {branch} if ends else set()
        self._is_complete = outside and not ends and all((place, n) in self._done for n in range(count))
