"""Splits shell text into commands and words, by position, so that one word can be edited in place."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_GAP = re.compile(r"(?:[ \t\ufeff]|\\\r?\n)+|#[^\r\n]*")
_PLAIN = re.compile(r"""(?:[^\s"'`$\\;&|()<>]|\\[^\r\n]|\$(?![({]))+""")
_HEREDOC = re.compile(r"""<<(?!<)-?[ \t]*["'\\]?([A-Za-z_]\w*)["']?""")
_INSIDE = re.compile(r"""\\.|\$[({]|["'`(){}]""", re.DOTALL)
_CLOSERS = {'"': '"', "`": "`", "$(": ")", "(": ")", "${": "}"}


class Word(NamedTuple):
    start: int
    end: int
    text: str


def commands(text: str, start: int, end: int) -> Iterator[list[Word]]:
    """The simple commands of a stretch of text. ``NAME=(a b)`` is one, and begins with the word ``NAME=``."""
    words: list[Word] = []
    heredocs: list[str] = []
    in_array = False
    at = start
    while at < end:
        if gap := _GAP.match(text, at, end):
            at = gap.end()
        elif text.startswith("<<<", at):
            at += 3
        elif heredoc := _HEREDOC.match(text, at, end):
            heredocs.append(heredoc[1])
            at = heredoc.end()
        elif (stop := _word_end(text, at, end)) > at:
            words.append(Word(at, stop, text[at:stop]))
            at = stop
        else:
            mark = text[at]
            if mark == "(" and words and words[-1].end == at and words[-1].text.endswith("="):
                in_array = True
            elif mark == ")" or (mark in "\n;&|(" and not in_array):
                in_array = False
                yield from [words] if words else []
                words = []
            at = _after_heredocs(text, at + 1, end, heredocs) if mark == "\n" else at + 1
    yield from [words] if words else []


def option(words: Sequence[str], *names: str) -> str | None:
    """The value of the last ``--name value`` or ``--name=value``."""
    found = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if name in names:
            found = value if equals else following
    return found


def _word_end(text: str, at: int, end: int) -> int:
    while at < end:
        if plain := _PLAIN.match(text, at, end):
            at = plain.end()
        elif text[at] in "\"'`$":
            at = _quoted_end(text, at, end)
        else:
            break
    return at


def _quoted_end(text: str, at: int, end: int) -> int:
    """Where the quotation or substitution that begins at ``at`` ends."""
    closers: list[str] = []
    while match := _INSIDE.search(text, at, end):
        mark, at = match[0], match.end()
        in_string = closers[-1:] == ['"']
        if closers and mark == closers[-1]:
            closers.pop()
        elif mark == "'" and not in_string and '"' not in closers[-2:]:
            at = text.find("'", at, end) + 1 or end
        elif mark in _CLOSERS and not (mark == "(" and closers[-1:] != [")"]):
            closers.append(_CLOSERS[mark])
        if not closers:
            return at
    return end


def _after_heredocs(text: str, at: int, end: int, delimiters: list[str]) -> int:
    for delimiter in delimiters:
        closing = re.compile(rf"^[ \t]*{delimiter}\r?$", re.MULTILINE).search(text, at, end)
        at = closing.end() if closing else end
    delimiters.clear()
    return at
