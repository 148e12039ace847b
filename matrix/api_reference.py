"""Writes docs/api.md from the docstrings of the public names. It reads source, so it needs no verl.

python matrix/api_reference.py
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from verl_compat.catalog import span
from verl_compat.catalog.history import releases_with_any
from verl_compat.catalog.stable_names import OWN_NAMES, STABLE_NAMES, is_ours

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"
#: The test that guards the interface says what is public.
INTERFACE = ROOT / "tests/test_public_interface.py"
HEADER = """# API reference

`python matrix/api_reference.py` writes this page from the docstrings. For the command line, run `verl-compat --help`.
"""

Function = ast.FunctionDef | ast.AsyncFunctionDef


def generate() -> str:
    others = [path.split(":") for path in _constant(_parse(INTERFACE), "OTHERS")]
    names = {module: _public_names(module) for module in _constant(_parse(INTERFACE), "MODULES")}
    for module, name in others:
        names.setdefault(module, {})[name] = module
    blocks = [HEADER.strip()]
    for module, homes in names.items():
        blocks += [f"## `{module}`", _text(_module(module))]
        for name in sorted(homes, key=str.lower):
            blocks += _describe(name, _definition(homes[name], name))
    return "\n\n".join(filter(None, [*blocks, *_verl_names()])) + "\n"


def _public_names(module: str) -> dict[str, str]:
    """Each with the module to look in."""
    tree = _module(module)
    if module == "verl_compat.config":
        return {name: f"{module}.{home}" for name, home in _constant(tree, "_HOMES").items()}
    if module != "verl_compat":
        return dict.fromkeys(_constant(tree, "__all__"), module)
    imported = [
        alias.name
        for node in tree.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname == alias.name
    ]
    ours = {name: paths[0].partition(":")[0] for name, paths in STABLE_NAMES.items() if is_ours(paths[0])}
    return dict.fromkeys(imported, module) | ours | OWN_NAMES


def _verl_names() -> Iterator[str]:
    yield "## verl's own objects"
    yield "Import these from `verl_compat`. verl documents them, and `verl-compat explain NAME` shows each signature."
    of_verl = {name: paths for name, paths in STABLE_NAMES.items() if not is_ours(paths[0])}
    rows = (f"| `{name}` | {span(releases_with_any(paths))} |" for name, paths in of_verl.items())
    yield "\n".join(["| Name | Releases |", "|---|---|", *rows])


def _definition(module: str, name: str) -> ast.stmt:
    """Follows imports to the statement that defines ``name``. Those for type checkers count too."""
    statements = [
        inner for node in _module(module).body for inner in (node.body if isinstance(node, ast.If) else [node])
    ]
    for node in reversed(statements):  # the last of some overloads is the function
        if isinstance(node, ast.ImportFrom):
            package = module.split(".") + [""] * (_file(module).name == "__init__.py")
            source = ".".join(filter(None, [*(package[: -node.level] if node.level else ()), node.module]))
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _definition(source, alias.name)
        elif name in _bound_by(node):
            return node
    raise LookupError(f"{module} neither defines nor imports {name}")


def _describe(name: str, node: ast.stmt) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(node, Function):
        yield from (f"`{_signature(node, name)}`", _text(node))
    elif isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        yield from (f"`class {name}{f'({bases})' if bases else ''}`", _text(node))
        yield "\n".join(filter(None, (_member(member, name) for member in node.body)))
    else:
        yield "A constant."


def _member(node: ast.stmt, owner: str) -> str:
    if isinstance(node, ast.AnnAssign) and not ast.unparse(node.target).startswith("_"):
        return f"- `{ast.unparse(node)}`"
    shown = ["__init__"] * (owner in _constant(_parse(INTERFACE), "BUILT_BY_USERS"))
    if not isinstance(node, Function) or (node.name.startswith("_") and node.name not in shown):
        return ""
    decorators = set(map(ast.unparse, node.decorator_list))
    if decorators & {"property", "cached_property"}:
        head = node.name + (f": {ast.unparse(node.returns)}" if node.returns else "")
    else:
        on_class = f"{owner}." * bool(decorators & {"classmethod", "staticmethod"})
        head = _signature(node, owner if node.name == "__init__" else on_class + node.name)
    return f"- `{head}` {' '.join(_text(node).split())}".rstrip()


def _signature(node: Function, name: str) -> str:
    parameters = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    returns = ast.unparse(node.returns) if node.returns else "None"
    return (
        "async " * isinstance(node, ast.AsyncFunctionDef)
        + f"{name}({parameters})"
        + f" -> {returns}" * (returns != "None")
    )


def _text(node: ast.Module | ast.ClassDef | Function) -> str:
    return (ast.get_docstring(node) or "").replace("``", "`")


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return list(map(ast.unparse, targets))


def _constant(tree: ast.Module, name: str) -> Any:
    return next(ast.literal_eval(n.value) for n in tree.body if isinstance(n, ast.Assign) and name in _bound_by(n))


def _file(module: str) -> Path:
    stem = ROOT / ("adapters" if module.startswith("verl_compat_adapters") else "") / module.replace(".", "/")
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")


def _module(module: str) -> ast.Module:
    return _parse(_file(module))


@cache
def _parse(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes())


if __name__ == "__main__":
    PAGE.write_text(generate(), "utf-8")
