"""Text as the shell puts it together from quotes, variables and arrays. It remembers where each part was written."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

#: Stand for text that is known only when the script runs: the caller's own arguments, and anything else.
#: A file that holds the second is never read, and the first is a control character.
PASSED, UNSEEN = "\1", "\0"

# What the grammar refuses although bash takes it, and what a CI service fills in first. None of it can be worked out.
_MASKED = re.compile(r"\$\{\{.*?\}\}|\$\(\((?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*\)\)|\$\[[^]\n]+\]")
_DEFAULT = re.compile(r"""(\$\{\w+:?[-=])((?:[^{}$\n]|\$\w)*)\}""")
_CONTINUED_VALUE = re.compile(r"^[ \t]*(?:export )?\w+=(?:[^\s\\]*\\\r?\n(?=\S))+", re.MULTILINE)
_BARE_ESCAPE = re.compile(r"\\\r?\n|\\(?=.)", re.DOTALL)
_QUOTED_ESCAPE = re.compile(r'\\\r?\n|\\(?=[$`"\\])')
_HEREDOC_ESCAPE = re.compile(r"\\\r?\n|\\(?=[$`\\])")
_ANSI_ESCAPE = re.compile(r"""\\(?=['"\\])""")
_CONTINUED = re.compile(r"(?:\\\r?\n)*")
_VARIABLE = re.compile(r"\$\{(\w+|[@*])(?:\[(\d+|[@*])\])?(?:\}|(:?[-=+?])|:(\d+)\}$)")
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion", "process_substitution")
_LONGEST = 2**20  # a variable that is doubled line by line would fill the memory
MOST_WORDS = 2**12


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


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(text: str) -> Node:
    """Letters that take more than a byte are masked, so take the text of a node from ``text``."""
    text = _MASKED.sub(lambda match: "${" + "_" * (len(match[0]) - 3) + "}", text.replace("\ufeff", " "))
    text = _DEFAULT.sub(lambda match: match[1] + re.sub(r"[][]", "_", match[2]) + "}", text)
    text = re.sub(r"\\(?=\s*\Z)", " ", text)
    # The grammar ends an assignment at a continued line.
    text = _CONTINUED_VALUE.sub(lambda match: re.sub(r"[\r\n]", "_", match[0]), text)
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


#: Arrays and scalars alike are lists. The script's arguments are under ``@``.
Variables = dict[str, list[Word]]


class _Fields:
    """The words that one written word becomes."""

    def __init__(self) -> None:
        self.words: list[Word] = []
        self.open: list[Piece] = []
        self._whole: Word | None = None

    def add(self, pieces: Sequence[Piece], whole: Word | None = None) -> None:
        if pieces:
            self._whole = None if any(piece.text for piece in self.open) else whole
            self.open += pieces

    def close(self) -> None:
        if self.open:
            span = self._whole and (self._whole.start, self._whole.end)
            self.words.append(Word.of(self.open, span))
        self.open, self._whole = [], None

    def split(self, word: Word) -> None:
        text = Text(word.pieces)
        chunks = list(re.finditer(r"[ \t\r\n]+|[^ \t\r\n]+", word.text))
        for chunk in chunks:
            if chunk[0][0] in " \t\r\n":
                self.close()
            else:
                pieces = text.cut(*chunk.span())
                self.add(pieces, word if len(chunks) == 1 else Word.of(pieces, text.span(*chunk.span())))


class Expander:
    def __init__(self, text: Text, variables: Variables, output_of: Callable[[Node], list[Piece] | None]) -> None:
        self.text = text
        self.variables = variables
        #: Where the statement that is being read begins in the file.
        self.statement = -1
        self._output_of = output_of

    def written(self, node: Node) -> str:
        return self.text.text[node.start_byte : node.end_byte]

    def words(self, nodes: Iterable[Node]) -> list[Word]:
        groups: list[list[Node]] = []
        for node in nodes:
            # A continued line with no space in it does not end the word.
            if groups and _CONTINUED.fullmatch(self.text.text, groups[-1][-1].end_byte, node.start_byte):
                groups[-1].append(node)
            elif node.type != "comment":
                groups.append([node])
        return [word for group in groups for word in self._word(group)]

    def value(self, node: Node | None) -> Word:
        """The right side of an assignment, which is not split."""
        fields = _Fields()
        if node:
            self._expand(node, fields, splits=False)
        fields.close()
        pieces = joined(fields.words)
        if node and self.written(node).startswith("~"):  # the home folder
            pieces = [*self.unseen(node).pieces, *Text(pieces).cut(1, _LONGEST)]
        return self._bounded(Word.of(pieces))

    def heredoc(self, body: Node, is_raw: bool) -> Word:
        if is_raw:
            return Word.of(self._literal(body.start_byte, body.end_byte))
        fields = _Fields()
        self._around(body, body.start_byte, body.end_byte, fields, _HEREDOC_ESCAPE)
        fields.close()
        return self._bounded(Word.of(joined(fields.words)))

    def unseen(self, node: Node, mark: str = UNSEEN) -> Word:
        start = next((piece.start for piece in self.text.cut(node.start_byte, node.start_byte + 1)), -1)
        return Word.of([Piece(mark, start, is_fixed=False, statement=self.statement)])

    def _bounded(self, word: Word) -> Word:
        is_long = len(word.text) > _LONGEST or len(word.pieces) > MOST_WORDS
        return Word.of([Piece(UNSEEN, word.start, is_fixed=False)]) if is_long else word

    def _word(self, nodes: list[Node]) -> list[Word]:
        fields = _Fields()
        for node in nodes:
            self._expand(node, fields, splits=True)
        fields.close()
        span = self.text.span(nodes[0].start_byte, nodes[-1].end_byte)
        if span and len(fields.words) == 1 and span[0] <= fields.words[0].start < span[1]:
            return [Word.of(fields.words[0].pieces, span)]
        return fields.words if len(fields.words) <= MOST_WORDS else [self.unseen(nodes[0])]

    def _literal(self, start: int, end: int, escape: re.Pattern[str] | None = None) -> list[Piece]:
        pieces: list[Piece] = []
        at = start
        while escape and (match := escape.search(self.text.text, at, end)):
            pieces += self.text.cut(start, match.start())
            start, at = match.end(), match.end() + (len(match[0]) == 1)
        pieces += self.text.cut(start, end)
        return [piece._replace(statement=self.statement) if piece.statement < 0 else piece for piece in pieces]

    def _expand(self, node: Node, fields: _Fields, splits: bool) -> None:
        kind, start, end = node.type, node.start_byte, node.end_byte
        if kind == "raw_string":
            fields.add([Piece("", -1), *self._literal(start + 1, end - 1)])
        elif kind == "ansi_c_string":
            plain = not re.search(r"""\\[^'"\\]""", self.written(node))
            fields.add(self._literal(start + 2, end - 1, _ANSI_ESCAPE) if plain else self.unseen(node).pieces)
        elif kind == "string":
            fields.add([] if "@" in self.written(node) else [Piece("", -1)])
            self._around(node, self.text.text.find('"', start) + 1, end - 1, fields, _QUOTED_ESCAPE)
        elif kind in _EXPANSIONS:
            self._substitute(node, fields, splits)
        elif kind in ("concatenation", "command_name", "translated_string"):
            for child in node.children[kind == "translated_string" :]:
                self._expand(child, fields, splits)
        else:
            fields.add(self._literal(start, end, _BARE_ESCAPE))

    def _around(self, node: Node, start: int, end: int, fields: _Fields, escape: re.Pattern[str]) -> None:
        """Quoted text with expansions in it."""
        for child in node.children:
            if child.type in _EXPANSIONS:
                # The grammar counts the space before an expansion as a part of it.
                fields.add(self._literal(start, child.end_byte - len(self.written(child).lstrip()), escape))
                self._substitute(child, fields, splits=False)
                start = child.end_byte
        fields.add(self._literal(start, end, escape))

    def _substitute(self, node: Node, fields: _Fields, splits: bool) -> None:
        written = self.written(node).lstrip()
        match = _VARIABLE.match(f"${{{written[1:]}}}" if node.type == "simple_expansion" else written)
        if match is None:
            output = self._output_of(node) if node.type == "command_substitution" else None
            return self._put([Word.of(output) if output else self.unseen(node)], fields, splits)
        name, index, operator, offset = match.groups()
        value = self._lookup(name, index)
        if operator and (other := self._other(node, name, operator, value, splits)) is not None:
            return self._put(other, fields, False)
        if value is None:
            # What the script sets only on another way through it is most likely empty on this one.
            is_passed = (name.isdecimal() and name != "0") or name in _assigned(self.text.text)
            value = [self.unseen(node, PASSED if is_passed else UNSEEN)]
        elif offset:
            is_list = name in "@*" or index in ("@", "*")
            value = value[max(int(offset) - (name in "@*"), 0) :] if is_list else [self.unseen(node)]
        return self._put([Word.of(joined(value))] if "*" in (name, index) else value, fields, splits)

    def _other(self, node: Node, name: str, operator: str, value: list[Word] | None, splits: bool) -> list[Word] | None:
        """What `${name:-other}` and similar forms give, if that is not the variable's own value."""
        texts, kinds = [word.text for word in value or ()], [child.type for child in node.children]
        is_set = texts not in ([], [PASSED]) and (":" not in operator or any(texts))
        is_certain = value is not None and all(piece.is_fixed for word in value for piece in word.pieces)
        if operator[-1] == "?" or (operator[-1] != "+" and is_set):
            return None
        if operator[-1] == "+" and not is_set and is_certain:
            return []
        if operator not in kinds:
            return [self.unseen(node)]
        inner = _Fields()
        start = node.children[kinds.index(operator)].end_byte
        # Inside double quotes, single ones are letters.
        quotes = (
            ("string",) if node.parent and node.parent.type == "string" else ("string", "raw_string", "ansi_c_string")
        )
        for child in node.children[kinds.index(operator) + 1 :]:
            for part in child.children if child.type == "concatenation" else [child]:
                if part.is_named and part.type not in (*_EXPANSIONS, *quotes):
                    continue
                if part.is_named or part == node.children[-1]:
                    self._put([Word.of(self._literal(start, part.start_byte, _BARE_ESCAPE))], inner, splits)
                    start = part.end_byte
                if part.is_named:
                    self._expand(part, inner, splits)
        inner.close()
        words = inner.words or [Word.of([Piece("", -1)])] * (not splits)
        if operator[-1] != "+" or not is_certain:
            words = [Word.of([piece._replace(is_fixed=False) for piece in word.pieces]) for word in words]
        if operator[-1] == "=":
            self.variables[name] = [Word.of(joined(words))]
        return words

    def _lookup(self, name: str, index: str | None) -> list[Word] | None:
        if name.isdecimal():
            before = self.variables["@"][: int(name)]
            # What the caller passes may be any number of words.
            return before[int(name) - 1 :] if int(name) and all(word.text != PASSED for word in before) else None
        value = self.variables.get("@" if name == "*" else name)
        if value is None or name in "@*" or index in ("@", "*"):
            return value
        return value[int(index or 0) :][:1]

    def _put(self, words: list[Word], fields: _Fields, splits: bool) -> None:
        for place, word in enumerate(words):
            if place:
                fields.close()
            if splits:
                fields.split(word)
            else:
                fields.add(word.pieces, word)


@lru_cache(16)
def _assigned(script: str) -> set[str]:
    return set(re.findall(r"\b([A-Za-z_]\w*)\+?=", script))
