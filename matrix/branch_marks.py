"""Compiles a module so that each branch, when it is taken, sets a byte of its own."""

from __future__ import annotations

import ast
from types import CodeType
from typing import NamedTuple

#: A builtin that `branch_recorder` defines. As a global it would be pickled with each function that Ray ships.
MARK = "__mark_branch__"


class Branch(NamedTuple):
    file: str
    line: int
    kind: str


def compile_marked(source: bytes, file: str, branches: list[Branch]) -> CodeType:
    """Appends the module's branches to `branches`. The byte of each is its index there."""
    tree = _Marker(file, branches).visit(ast.parse(source, file))
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


class _Marker(ast.NodeTransformer):
    def __init__(self, file: str, branches: list[Branch]) -> None:
        self._file, self._branches = file, branches

    def _mark(self, node: ast.stmt | ast.expr | ast.excepthandler | ast.pattern, kind: str) -> ast.expr:
        arguments: list[ast.expr] = [ast.Constant(len(self._branches)), ast.Constant(1)]
        self._branches.append(Branch(self._file, node.lineno, kind))
        return ast.Call(ast.Name(MARK, ast.Load()), arguments, [])

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        self.generic_visit(node)
        # A body of only a docstring or `...` declares an interface.
        if not all(isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant) for line in node.body):
            node.body.insert(int(ast.get_docstring(node) is not None), ast.Expr(self._mark(node, "call")))
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        if ast.unparse(node.test) == "TYPE_CHECKING":
            return node
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._mark(node, "true")))
        node.orelse.insert(0, ast.Expr(self._mark(node, "false")))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        # A mark returns None.
        node.body = ast.BoolOp(ast.Or(), [self._mark(node, "true"), node.body])
        node.orelse = ast.BoolOp(ast.Or(), [self._mark(node, "false"), node.orelse])
        return node

    def visit_For(self, node: ast.For | ast.AsyncFor | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._mark(node, "loop")))
        if not (isinstance(node, ast.While) and isinstance(node.test, ast.Constant)):
            node.orelse.insert(0, ast.Expr(self._mark(node, "end of loop")))
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._mark(node, "except")))
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._mark(node.pattern, "case")))
        return node

    visit_AsyncFunctionDef = visit_FunctionDef
    visit_AsyncFor = visit_While = visit_For
