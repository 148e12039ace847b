"""Jobs that Python code starts as another process, whose overrides we do not follow."""

from __future__ import annotations

import ast
import re

from verl_compat.check.python.context import Context
from verl_compat.check.python.values import text_of

_MENTION = re.compile(r"""-m["',\s]+verl\.""")
_COMMAND = re.compile(r"-m\s+(verl\.[\w.]+)")


def check(context: Context, module: ast.Module) -> None:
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
