"""Parses bash with tree-sitter, at the same offsets as the text has."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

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
