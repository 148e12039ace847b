"""Checks one Python file, and plans the edits for the imports that have a certain replacement."""

from __future__ import annotations

import ast
import re

from verl_compat.catalog.source import parse
from verl_compat.check import absence
from verl_compat.check.findings import UNCHECKED, Edit, Finding, Releases, Source, UnreadableError
from verl_compat.check.project import FileTask
from verl_compat.check.python import written_settings
from verl_compat.check.python.context import Context
from verl_compat.check.python.modules import modules_of
from verl_compat.check.python.statements import Statements

_GAP = r"(?:\s|\\\r?\n|\\\r)"
_HEAD = re.compile(rf"from{_GAP}+(.+?){_GAP}+import\b", re.DOTALL)
_COMMA_AFTER = re.compile(r"(?:\s|\\|#[^\r\n]*[\r\n])*(,[ \t]*)")


def check(source: Source, task: FileTask) -> None:
    try:
        context = Context(source, task, _parse(source))
        statements = Statements(context)
        written_settings.check_launches(context)
        statements.read_module(context.module)
    except (RecursionError, MemoryError):
        raise UnreadableError("it is nested too deeply") from None
    reach = _reach(context)
    for fault in context.faults.values():
        fault.finding.fails_on &= task.releases & reach.get(fault.owner, task.releases)
        if fault.finding.fails_on and fault.unless and fault.unless():
            fault.finding.fails_on = frozenset()
    source.findings = [finding for finding in source.findings if finding.fails_on or finding.rule == UNCHECKED]
    modules_of(task.project).publish(source.path, context.scope.names)
    for statement, failed in statements.failed_imports.items():
        wanted = {alias: found for alias, found in failed.items() if found.fails_on and task.wants(source, found)}
        _add_edits(context, statement, wanted, task)
    statements.release_tree()


def _parse(source: Source) -> ast.Module:
    try:
        return parse(source.text)
    except SyntaxError as error:
        raise UnreadableError(f"it does not parse: {error.msg}", error.lineno or 1, error.offset or 1) from None
    except UnicodeEncodeError as error:
        cause = f"Python cannot decode it (a byte is not {source.encoding}). Save it as UTF-8"
        raise UnreadableError(cause, source.line_at(error.start)) from None


def _reach(context: Context) -> dict[str, Releases]:
    """Where each function or class runs, if this file uses it only behind guards."""
    callers = {
        name: outside
        for name, mentions in context.mentions.items()
        if (outside := [(owner, live) for owner, live in mentions if owner != name])
    }
    callers |= {name: [(own, context.releases)] for name, own in context.enclosing.items() if name not in callers}
    callees: dict[str, set[str]] = {}
    for name, mentions in callers.items():
        for owner, _ in mentions:
            callees.setdefault(owner, set()).add(name)
    reach = dict.fromkeys(callers, context.releases)
    stale = set(callers)
    while stale:
        name = stale.pop()
        now = frozenset().union(*(live & reach.get(owner, live) for owner, live in callers[name]))
        if now != reach[name]:
            reach[name] = now
            stale |= callees.get(name, set())
    return reach


def _add_edits(
    context: Context, statement: ast.Import | ast.ImportFrom, failed: dict[ast.alias, Finding], task: FileTask
) -> None:
    if isinstance(statement, ast.Import):
        for alias, finding in failed.items():
            start = context.offset(alias.lineno, alias.col_offset)
            new = task.target and absence.moved_module(alias.name, task.target)
            if new and context.source.text.startswith(alias.name, start):
                finding.edits = (Edit(start, start + len(alias.name), new),)
        return
    moves = {}
    for alias in failed:
        if new := absence.replacement(f"{statement.module}:{alias.name}", task.releases, task.target):
            moves[alias] = new.partition(":")[::2]
    if moves:
        edits = tuple(_Rewrite(context, statement, moves).edits())
        for alias in moves:
            failed[alias].edits = edits


class _Rewrite:
    def __init__(self, context: Context, statement: ast.ImportFrom, moves: dict[ast.alias, tuple[str, str]]) -> None:
        self.context = context
        self.text = context.source.text
        self.statement = statement
        self.moves = moves

    def edits(self) -> list[Edit]:
        statement = self.statement
        modules = {alias: self.moves.get(alias, (statement.module,))[0] for alias in statement.names}
        # The statement stays with the names that do not move, or else goes where its first name goes.
        home = statement.module if statement.module in modules.values() else modules[statement.names[0]]
        staying = [alias for alias in statement.names if modules[alias] == home]
        edits = [Edit(*self._span(alias), self._spelled(alias)) for alias in staying if alias in self.moves]
        head = _HEAD.match(self.text, self._span(statement)[0])
        assert head is not None and home is not None
        edits.append(Edit(*head.span(1), home if home != statement.module else head[1]))
        leaving: dict[str, list[str]] = {}
        for place, alias in enumerate(statement.names):
            if modules[alias] != home:
                leaving.setdefault(self.moves[alias][0], []).append(self._spelled(alias))
                edits += self._removal(place, alias.lineno, is_after_last=place > statement.names.index(staying[-1]))
        lines = [f"from {module} import {', '.join(names)}" for module, names in leaving.items()]
        return [*edits, self._insertion(lines)] if lines else edits

    def _span(self, node: ast.alias | ast.stmt) -> tuple[int, int]:
        offset = self.context.offset
        return offset(node.lineno, node.col_offset), offset(node.end_lineno or 0, node.end_col_offset or 0)

    def _spelled(self, alias: ast.alias) -> str:
        name, bound = self.moves[alias][1], alias.asname or alias.name
        return name if name == bound and not alias.asname else f"{name} as {bound}"

    def _removal(self, place: int, line: int, is_after_last: bool) -> list[Edit]:
        source, names = self.context.source, self.statement.names
        start, end = self._span(names[place])
        line_start = source.line_starts[line - 1]
        rest = "".join(source.line(line).replace(self.text[start:end], "", 1).split())
        if self._is_bracketed() and (rest == "," or (not rest and place == len(names) - 1)):
            return [Edit(line_start, line_start + len(source.line(line)), "")]
        if is_after_last and not (self._is_bracketed() and names[place - 1].end_lineno != line):
            return [Edit(self._span(names[place - 1])[1], end, "")]
        comma = _COMMA_AFTER.match(self.text, end, self._span(self.statement)[1])
        return [Edit(start, end, ""), *([Edit(*comma.span(1), "")] if comma else [])]

    def _is_bracketed(self) -> bool:
        return self.text[self._span(self.statement)[1] - 1] == ")"

    def _insertion(self, statements: list[str]) -> Edit:
        source, statement = self.context.source, self.statement
        start, end = self._span(statement)
        indent = self.text[source.line_starts[statement.lineno - 1] : start]
        last = source.line(statement.end_lineno or 0)
        line_end = source.line_starts[(statement.end_lineno or 0) - 1] + len(last.rstrip("\r\n"))
        if indent.strip() or self.text[end:line_end].lstrip().startswith(";"):
            return Edit(end, end, "".join(f"; {new}" for new in statements))
        return Edit(line_end, line_end, "".join(f"{source.newline}{indent}{new}" for new in statements))
