"""Checks one Python file."""

from __future__ import annotations

import ast
import re

from verl_compat.catalog.source import parse
from verl_compat.check.findings import UNCHECKED, Releases, Source, UnreadableError
from verl_compat.check.project import FileTask
from verl_compat.check.python.context import Context
from verl_compat.check.python.import_edits import add_edits
from verl_compat.check.python.modules import modules_of
from verl_compat.check.python.statements import Statements
from verl_compat.check.python.values import text_of


def check(source: Source, task: FileTask) -> None:
    context = Context(source, task.project, task.releases | task.written_for, task.aliased)
    statements = Statements(context)
    try:
        module = _parse(source)
        _check_launches(context, module)
        statements.read_module(module)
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
        add_edits(context, statement, wanted, task)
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


_MENTION = re.compile(r"""-m["',\s]+verl\.""")
_COMMAND = re.compile(r"-m\s+(verl\.[\w.]+)")


def _check_launches(context: Context, module: ast.Module) -> None:
    if not _MENTION.search(context.source.text):
        return
    said: set[ast.AST] = set()
    for node in ast.walk(module):
        name = ""
        if isinstance(node, ast.Expr | ast.Raise | ast.Assert) and not _starts_something(node):
            said.update(ast.walk(node))  # a docstring or a message
        elif isinstance(node, ast.Constant) and (command := _COMMAND.search(text_of(node))):
            name = command[1]
        elif isinstance(node, ast.List | ast.Tuple) and "-m" in (texts := list(map(text_of, node.elts)))[:-2]:
            name = texts[texts.index("-m") + 1]
        if name.startswith("verl.") and node not in said and isinstance(node, ast.expr):
            context.unchecked(node, name, f"The arguments of {name} were not checked: Python code puts them together")


def _starts_something(node: ast.stmt) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and not re.search(r"print|log|warn", ast.unparse(call.func))
