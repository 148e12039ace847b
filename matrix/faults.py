"""The one-line faults that can be planted in a module."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_OPERATORS: dict[type, type] = {
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
}
_FUNCTIONS = {"min": "max", "max": "min", "any": "all", "all": "any"}


@dataclass(frozen=True)
class Fault:
    line: int
    column: int
    old: str
    new: str
    #: The place of the changed node in `ast.walk`.
    position: int

    def __str__(self) -> str:
        return f"{self.line}:{self.column}: {self.old}  ->  {self.new}"

    def planted_in(self, source: str) -> str:
        tree = ast.parse(source)
        target = list(ast.walk(tree))[self.position]

        class Plant(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                return _changed(node) if node is target else self.generic_visit(node)

        return ast.unparse(Plant().visit(tree))


def faults_in(source: str) -> Iterator[Fault]:
    nodes = list(ast.walk(ast.parse(source)))
    wording = {id(inner) for node in nodes for part in _wording(node) for inner in ast.walk(part)}
    for position, node in enumerate(nodes):
        if isinstance(node, ast.stmt | ast.expr) and id(node) not in wording and (new := _changed(node)):
            yield Fault(node.lineno, node.col_offset, ast.unparse(node)[:100], ast.unparse(new)[:100], position)


def _wording(node: ast.AST) -> list[ast.AST]:
    """The parts of `node` that only shape a message."""
    if isinstance(node, ast.Raise) and node.exc:
        return [node.exc]
    is_wording = isinstance(node, ast.JoinedStr) or (isinstance(node, ast.keyword) and node.arg == "stacklevel")
    return [node] if is_wording else []


def _changed(node: ast.AST) -> ast.AST | None:
    new: Any = copy.copy(node)
    match node:
        case ast.Compare(ops=[first, *rest]):
            new.ops = [_OPERATORS[type(first)](), *rest]
        case ast.BoolOp(op=op) | ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in _OPERATORS:
            new.op = _OPERATORS[type(op)]()
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return operand
        case ast.IfExp(body=body, orelse=orelse):
            new.body, new.orelse = orelse, body
        case ast.Constant(value=bool(value)):
            new.value = not value
        case ast.Constant(value=int(value)):
            new.value = value + 1
        case ast.Name(id=name) if name in _FUNCTIONS:
            new.id = _FUNCTIONS[name]
        case ast.Raise() | ast.Expr(value=ast.Call()) | ast.Assign(targets=[ast.Attribute() | ast.Subscript()]):
            return ast.Pass()
        case _:
            return None
    return new
