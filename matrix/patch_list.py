"""Lists each function that is decorated with `@patch`, for the manual's site. It reads source, so it needs no verl.

python matrix/patch_list.py
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog.releases import KNOWN_RELEASES, RELEASES, read_ranges, span
from verl_compat.installed import traits

ROOT = Path(__file__).parents[1]
SOURCES = (ROOT / "verl_compat", ROOT / "adapters/verl_compat_adapters")


class Row(NamedTuple):
    package: str
    function: str
    target: str
    releases: str
    reason: str


def source_files() -> Iterator[tuple[str, Path]]:
    """Each file, after the name of its package."""
    for source in SOURCES:
        for file in sorted(source.rglob("*.py")):
            yield f"{source.name}.{file.relative_to(source).parts[0].removesuffix('.py')}", file


def patches() -> Iterator[Row]:
    for package, file in source_files():
        text = file.read_text("utf-8")
        if "@patch(" not in text:
            continue
        for node in ast.walk(module := ast.parse(text)):
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            for call in node.decorator_list:
                if isinstance(call, ast.Call) and ast.unparse(call.func) == "patch":
                    yield _row(package, node, call, _text(call.args[0], module))


def generate() -> str:
    """Markdown. A row's releases are those that the patch's trait allows."""
    lines = []
    for package, rows in groupby(patches(), lambda row: row.package):
        lines += [f"## `{package}`", "", "| Target | Releases | Reason |", "|---|---|---|"]
        lines += [f"| `{row.target}` | {row.releases} | {row.reason} |" for row in rows]
        lines.append("")
    return "\n".join(lines)


def _text(node: ast.expr, module: ast.Module) -> str:
    """Of a string, or of an f-string of the module's own constants."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(_text(part, module) for part in parts)
        case ast.FormattedValue(value=value):
            return _text(value, module)
        case ast.Name(id=name):
            for statement in module.body:
                if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
                    return _text(statement.value, module)
    raise ValueError(f"A patch's target may use only its module's string constants, and {ast.unparse(node)} is none.")


def _row(package: str, function: ast.FunctionDef | ast.AsyncFunctionDef, call: ast.Call, target: str) -> Row:
    when = next((keyword.value for keyword in call.keywords if keyword.arg == "when"), None)
    allowed = RELEASES if when is None else _releases(when)
    reason = " ".join((ast.get_docstring(function) or "").partition("\n\n")[0].split()).replace("|", r"\|")
    return Row(package, function.name, target, "all" if allowed == RELEASES else span(allowed), reason)


def _releases(when: ast.expr) -> tuple[str, ...]:
    """Those on which `traits.X` or `~traits.X` is true. Any other condition says nothing about releases."""
    text = ast.unparse(when)
    trait = getattr(traits, text.lstrip("~").removeprefix("traits."), None)
    if not isinstance(trait, traits.Trait):
        return RELEASES
    having = read_ranges(trait.releases)
    if isinstance(trait, traits.Change):
        having = frozenset(KNOWN_RELEASES[min(map(KNOWN_RELEASES.index, having)) :])
    return tuple(release for release in RELEASES if (release in having) != text.startswith("~"))


if __name__ == "__main__":
    print(generate())
