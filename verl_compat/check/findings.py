"""The rules by name, a user's file, and what is found in it."""

from __future__ import annotations

import io
import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog import span
from verl_compat.errors import ConfigError

UNREADABLE = "unreadable-file"
UNCHECKED = "unchecked"

SEVERITIES = {
    "missing-module": "error",
    "missing-name": "error",
    "missing-member": "error",
    "call-arguments": "error",
    "override-arguments": "error",
    "ray-actor": "error",
    "shifted-argument": "warning",
    "uncalled-override": "warning",
    "skipped-constructor": "warning",
    "changed-contract": "warning",
    "broken-contract": "error",
    "transformers": "warning",
    "config-read": "error",
    "named-key": "warning",
    "missing-entry-point": "error",
    "missing-config": "error",
    "search-path": "warning",
    "moved-key": "error",
    "removed-key": "error",
    "inert-key": "error",
    "override-prefix": "error",
    "invalid-value": "error",
    "missing-value": "error",
    "changed-meaning": "warning",
    "pin-conflict": "error",
    UNCHECKED: "warning",
    UNREADABLE: "error",
}
Releases = frozenset[str]
_SILENCE = re.compile(r"#[ \t]*verl-compat:[ \t]*ignore\b(?:[ \t]*\[([\w, -]*)\])?")


def parse_rules(words: Iterable[str]) -> frozenset[str]:
    """The rules that ``words`` name, each of which may be a list with commas."""
    names = frozenset(name for word in words for name in word.replace(",", " ").split())
    if unknown := names - SEVERITIES.keys():
        raise ConfigError(f"There is no rule {min(unknown)!r}. The rules are {', '.join(SEVERITIES)}.")
    return names


class Edit(NamedTuple):
    """Puts ``text`` in place of the characters from ``start`` to ``end``."""

    start: int
    end: int
    text: str


@dataclass
class Finding:
    path: Path
    line: int
    column: int
    rule: str
    subject: str
    fails_on: Releases
    problem: str
    advice: str = ""
    #: The first line of the statement or command, where a comment can silence it too.
    statement_line: int = 0
    edits: tuple[Edit, ...] = ()
    #: False if it holds only for a config like verl's own, and the job's config was not seen.
    is_certain: bool = True

    @property
    def severity(self) -> str:
        return SEVERITIES[self.rule] if self.is_certain else "warning"

    @property
    def headline(self) -> str:
        return f"{self.problem} on {span(self.fails_on)}" if self.fails_on else self.problem

    @property
    def message(self) -> str:
        return f"{self.headline}. {self.advice}".rstrip()


@dataclass
class Source:
    """A file's text, with its line ends as they are. Encoding it again gives the file's own bytes."""

    path: Path
    text: str
    encoding: str = "utf-8"
    findings: list[Finding] = field(default_factory=list)

    @cached_property
    def line_starts(self) -> list[int]:
        starts = [0, *accumulate(map(len, io.StringIO(self.text, newline="")))]
        return starts[:-1] if self.text[-1:] not in "\r\n" else starts

    @cached_property
    def newline(self) -> str:
        first = self.line(1)
        return first[len(first.rstrip("\r\n")) :] or "\n"

    @cached_property
    def silenced(self) -> dict[int, set[str]]:
        """The rules that comments switch off, by line. ``*`` stands for all."""
        rules: dict[int, set[str]] = {}
        for comment in _SILENCE.finditer(self.text):
            number = self.line_at(comment.start())
            if not self.text[self.line_starts[number - 1] : comment.start()].strip():
                number += 1
            rules.setdefault(number, set()).update(
                ["*"] if comment[1] is None else comment[1].replace(",", " ").split()
            )
        return rules

    def line(self, number: int) -> str:
        starts = self.line_starts
        return self.text[starts[number - 1] : starts[number] if number < len(starts) else None]

    def line_at(self, offset: int) -> int:
        return bisect_right(self.line_starts, offset)

    def add(
        self,
        offset: int,
        rule: str,
        subject: str,
        fails_on: Iterable[str],
        problem: str,
        advice: str = "",
        statement_line: int = 0,
    ) -> Finding:
        line = self.line_at(offset)
        column = offset - self.line_starts[line - 1] + 1
        place = self.path, line, column
        finding = Finding(*place, rule, subject, frozenset(fails_on), problem, advice, statement_line or line)
        self.findings.append(finding)
        return finding

    def add_unchecked(self, offset: int, subject: str, problem: str, statement_line: int = 0) -> Finding:
        """Notes a place that was not understood, so that the summary cannot pass it off as fine."""
        advice = f"Look at it yourself, then mark it with `# verl-compat: ignore[{UNCHECKED}]`."
        return self.add(offset, UNCHECKED, subject, (), problem, advice, statement_line)

    def merge_findings(self, first: int = 0) -> None:
        """Makes one of the findings that say the same of one place, from the ``first`` on."""
        merged: dict[tuple[int, int, str, str], Finding] = {}
        for finding in self.findings[first:]:
            kept = merged.setdefault((finding.line, finding.column, finding.rule, finding.problem), finding)
            kept.fails_on |= finding.fails_on
            kept.is_certain |= finding.is_certain
        self.findings[first:] = merged.values()


class UnreadableError(Exception):
    """A file cannot be checked."""

    def __init__(self, cause: str, line: int = 1, column: int = 1) -> None:
        super().__init__(cause)
        self.line, self.column = line, column
