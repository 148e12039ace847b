"""A handler guards an import only if the code works without it. This follows what the handler leaves behind."""

from __future__ import annotations

import ast
import re

from verl_compat.check import absence
from verl_compat.check.findings import Releases
from verl_compat.check.python.context import Catcher, Context
from verl_compat.check.python.values import Known, Values, last_name

_VERL_ITSELF = re.compile(r"_*(has_|have_|is_)?verl(_available|_installed)?", re.IGNORECASE)
_EXITS = ("exit", "_exit", "quit")


def stops(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    return isinstance(last, ast.Raise) or (isinstance(last, ast.Expr) and last_name(last.value) in _EXITS)


def recovers(handler: ast.ExceptHandler) -> bool:
    """One that stops only describes the fault. So does one that takes an installed verl for absent."""
    targets = (target for line in handler.body if isinstance(line, ast.Assign) for target in line.targets)
    return not stops(handler.body) and not any(_VERL_ITSELF.fullmatch(last_name(target)) for target in targets)


def names_in_use(context: Context, node: ast.Try) -> set[str]:
    """Those that the `try` binds, and that have a meaning before it."""
    return {name for line in node.body for name in _bound_by(line) if name in context.scope.names}


def mark(context: Context, node: ast.Try, catcher: Catcher, bound_before: set[str]) -> None:
    """After the `try`: the constants and the unbound names that stand where an import has failed."""
    handled = {name for handler in node.handlers for part in ast.walk(handler) for name in _bound_by(part)}
    tried = {name: line for line in (*node.body, *node.orelse) for name in _bound_by(line)}
    for name in handled | tried.keys() if "*" not in handled else ():
        values = dict(context.scope.get(name))
        for release, (line, path) in catcher.imports.items():
            thing = values.get(release)
            is_skipped = name in tried and (tried[name].end_lineno or 0) >= line
            is_unbound = is_skipped and name not in handled and name not in bound_before
            is_stand_in = isinstance(thing, Known) and (is_skipped or name in handled)
            if release in context.live and (is_unbound or is_stand_in):
                values[release] = Known(None if is_unbound or not thing else thing.value, True, failed_import=path)
        if values:
            context.scope.names[name] = values


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
    return [node.name] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) else []


def check_use(context: Context, node: ast.expr, values: Values) -> None:
    """A call of ``values``, an attribute of them, or a class made from them."""
    for release, thing in values.items() if Known in map(type, values.values()) else ():
        if type(thing) is Known and thing.failed_import and thing.value is None:
            _report(context, node, thing.failed_import, release, "and this uses it with no test before")


def check_stop(context: Context, test: ast.expr, releases: Releases) -> None:
    """``test`` certainly ends the program on ``releases``."""
    for name in (part for part in ast.walk(test) if isinstance(part, ast.Name)) if releases else ():
        for release, thing in context.scope.get(name.id).items():
            if release in releases and isinstance(thing, Known) and thing.failed_import:
                _report(context, test, thing.failed_import, release, "and this test then stops the program")


def _report(context: Context, node: ast.expr, path: str, release: str, outcome: str) -> None:
    rule, subject = absence.rule_for(path, frozenset([release])), absence.dotted(path)
    context.report(rule, node, subject, [release], f"The import of `{subject}` fails, {outcome},", absence.advice(path))
