"""Reads the names that a source tree defines, without importing it.

Each name gets a one-line spec. The catalog stores these lines, and the probes compute them on demand:

    def(a, b=1)                     a function or method; after staticmethod, classmethod, remote or async
    class(verl.a:Base)              a class and its bases;  actor(...) if ray.remote wraps it
    dataclass(verl.a:Base)          its fields are the ``field`` and ``optional field`` members
    = verl.a:Name   = verl.a        a name or module imported from verl
    foreign                         imported from another package
    value  property                 anything else
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_OWN_PACKAGES = ("verl", "recipe")
_LONGEST_DEFAULT = 24


class SourceTree:
    """The folder that holds the ``verl`` package: site-packages, an unpacked wheel or a checkout."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names: dict[str, dict[str, str]] = {}
        self._exports: dict[str, list[str]] = {}

    def modules(self) -> list[str]:
        """Every module of verl, with the folders that lead to them."""
        found: set[str] = set()
        for file in (self.root / "verl").rglob("*.py"):
            parts = file.relative_to(self.root).with_suffix("").parts
            found.update(".".join(parts[:end]) for end in range(1, len(parts) + 1))
        return sorted(name for name in found if not name.endswith(".__init__"))

    def file(self, module: str) -> Path | None:
        base = self.root.joinpath(*module.split("."))
        return next((f for f in (base / "__init__.py", base.with_name(f"{base.name}.py")) if f.is_file()), None)

    def has_module(self, module: str) -> bool:
        # A folder alone proves nothing: 0.7.1 ships fully_async_policy with only its YAML.
        folder = self.root.joinpath(*module.split("."))
        return self.file(module) is not None or (folder.is_dir() and any(folder.rglob("*.py")))

    def names(self, module: str) -> dict[str, str]:
        """Specs by name; a class's members are keyed ``Class.member``."""
        if module not in self._names:
            # Stored before it is filled, so that star imports in a circle end.
            names = self._names[module] = {}
            for statement in self._statements(module):
                names.update(self._bindings(module, statement))
        return self._names[module]

    def definitions(self, module: str) -> dict[str, Definition]:
        return {node.name: node for node in self._statements(module) if isinstance(node, Definition)}

    def _statements(self, module: str) -> Iterator[ast.stmt]:
        file = self.file(module)
        return _run_at_import(parse(file.read_bytes(), str(file)).body if file else [])

    def _bindings(self, module: str, node: ast.stmt) -> Iterator[tuple[str, str]]:
        if isinstance(node, ast.ClassDef):
            bases = ", ".join(self._qualify(module, base) for base in node.bases)
            yield node.name, f"{_class_kind(node)}({bases})"
            yield from ((f"{node.name}.{name}", spec) for name, spec in _members(node))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, function_spec(node)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                target = alias.name if alias.asname else alias.name.partition(".")[0]
                yield alias.asname or target, f"= {target}" if _is_own(target) else "foreign"
        elif isinstance(node, ast.ImportFrom):
            yield from self._imported(module, node)
        else:
            for name in _assigned(node):
                if name == "__all__":
                    self._exports.setdefault(module, []).extend(self._listed(module, node))
                elif name not in self._names[module]:  # `X = None` in a fallback does not hide the import
                    yield name, "value"

    def _imported(self, module: str, node: ast.ImportFrom) -> Iterator[tuple[str, str]]:
        source = node.module or ""
        if node.level:
            file = self.file(module)
            depth = node.level - (file is not None and file.name == "__init__.py")
            source = ".".join(filter(None, [module.rsplit(".", depth)[0], source]))
        for alias in node.names:
            if not _is_own(source):
                if alias.name != "*":
                    yield alias.asname or alias.name, "foreign"
            elif alias.name == "*":
                public = [name for name in self.names(source) if "." not in name and name[0] != "_"]
                yield from ((name, f"= {source}:{name}") for name in self._exports.get(source, public))
            elif self.has_module(source) or (alias.asname or alias.name) not in self._names[module]:
                submodule = f"{source}.{alias.name}"
                is_module = self.has_module(submodule) and (source == module or alias.name not in self.names(source))
                yield (
                    alias.asname or alias.name,
                    f"= {submodule}" if is_module else f"= {source}:{alias.name}",
                )

    def _listed(self, module: str, node: ast.stmt) -> Iterator[str]:
        """The entries of an ``__all__``, which verl often sums from those of submodules."""
        for part in ast.walk(node):
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                yield part.value
            elif isinstance(part, ast.Attribute) and part.attr == "__all__":
                submodule = f"{module}.{ast.unparse(part.value)}"
                self.names(submodule)
                yield from self._exports.get(submodule, [])

    def _qualify(self, module: str, base: ast.expr) -> str:
        name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
        spec = self._names[module].get(name, "foreign")
        if spec == "foreign":
            return name if all(part.isidentifier() for part in name.split(".")) else "?"
        return spec[2:] if spec.startswith("= ") else f"{module}:{name}"


def decode(data: bytes, encoding: str = "utf-8-sig") -> str:
    """The text of a user's file. A byte that does not fit becomes a surrogate, so that it can be written back."""
    return data.decode(encoding, "surrogateescape")


def parse(source: str | bytes, file: str = "<unknown>") -> ast.Module:
    """``ast.parse`` without its warnings about other people's code, such as invalid escapes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source, file)


def _is_own(module: str) -> bool:
    return module.partition(".")[0] in _OWN_PACKAGES


def _run_at_import(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that an import may run, fallbacks first so that the main branch wins."""
    for node in body:
        if isinstance(node, ast.If):
            yield from _run_at_import(node.orelse)
            test = ast.unparse(node.test)
            if not test.endswith("TYPE_CHECKING") and "__main__" not in test:
                yield from _run_at_import(node.body)
        elif isinstance(node, ast.Try):
            for block in (
                *(handler.body for handler in node.handlers),
                node.body,
                node.orelse,
                node.finalbody,
            ):
                yield from _run_at_import(block)
        elif isinstance(node, ast.With):
            yield from _run_at_import(node.body)
        else:
            yield node


def _assigned(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value is not None:
        targets = [node.target]
    else:
        return
    for target in targets:
        parts = target.elts if isinstance(target, ast.Tuple) else [target]
        yield from (part.id for part in parts if isinstance(part, ast.Name))


def _decorators(node: Definition) -> list[str]:
    return [ast.unparse(d.func if isinstance(d, ast.Call) else d) for d in node.decorator_list]


def _class_kind(node: ast.ClassDef) -> str:
    decorators = _decorators(node)
    if "ray.remote" in decorators:
        return "actor"
    return "dataclass" if any(name.endswith("dataclass") for name in decorators) else "class"


def _members(node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for member in _run_at_import(node.body):
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            yield member.name, function_spec(member)
        elif isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name):
            yield member.target.id, "field" if member.value is None else "optional field"
        elif isinstance(member, ast.ClassDef):
            yield member.name, "value"
        else:
            yield from ((name, "value") for name in _assigned(member))


def function_spec(node: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    decorators = _decorators(node)
    if any(name.endswith(("property", ".setter")) for name in decorators):
        return "property"
    prefix = [name for name in decorators if name in ("staticmethod", "classmethod")]
    prefix += ["remote"] * ("ray.remote" in decorators) + ["async"] * isinstance(node, ast.AsyncFunctionDef)
    return " ".join([*prefix, f"def({_parameters(node.args)})"])


def _parameters(arguments: ast.arguments) -> str:
    def bare(parameter: ast.arg) -> ast.arg:
        return ast.arg(parameter.arg)

    def short(default: ast.expr) -> ast.expr:
        plain = isinstance(default, ast.Constant) and len(repr(default.value)) <= _LONGEST_DEFAULT
        return default if plain else ast.Constant(...)

    return ast.unparse(
        ast.arguments(
            posonlyargs=[bare(parameter) for parameter in arguments.posonlyargs],
            args=[bare(parameter) for parameter in arguments.args],
            vararg=arguments.vararg and bare(arguments.vararg),
            kwonlyargs=[bare(parameter) for parameter in arguments.kwonlyargs],
            kw_defaults=[default and short(default) for default in arguments.kw_defaults],
            kwarg=arguments.kwarg and bare(arguments.kwarg),
            defaults=[short(default) for default in arguments.defaults],
        )
    )
