"""Reads how each release uses its own classes, in the format of `verl_compat.catalog.usage`."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from verl_compat.catalog.releases import write_ranges
from verl_compat.catalog.source import SourceTree, parse

Function = ast.FunctionDef | ast.AsyncFunctionDef
Fact = tuple[str, str]
#: The function that hands out what each decorator registers.
REGISTRIES = {"get_policy_loss_fn": "register_policy_loss", "get_adv_estimator_fn": "register_adv_est"}


def read(trees: dict[str, Path]) -> dict[str, str]:
    """The catalog's usage file, from each release's folder that holds the unpacked `verl/`."""
    seen: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for release, folder in trees.items():
        facts = set(_facts(SourceTree(folder)))
        for subject, item in {fact for fact in facts if not fact[0].startswith("takes")} | set(_sent(facts)):
            seen[subject][item].append(release)
    methods = seen.pop("methods")
    lines = []
    for subject, items in sorted(seen.items()):
        rows = defaultdict(list)
        for item, releases in sorted(items.items()):
            rows[write_ranges(releases, list(trees))].append(item)
        kind, _, name = subject.partition(" ")
        never_changes = all(len(releases) == len(trees) for releases in items.values())
        if kind not in ("calls", "sends") or (name in methods and not never_changes):
            lines.append("\t".join([subject, *(" ".join([ranges, *row]) for ranges, row in rows.items())]))
    return {"usage.txt": "\n".join(lines) + "\n"}


def _facts(tree: SourceTree) -> Iterator[Fact]:
    for module in tree.modules():
        file = tree.file(module)
        for node in parse(file.read_bytes()).body if file else []:
            yield from _registry_facts(module, node)
            if not isinstance(node, ast.ClassDef):
                yield from _calls(node, "")
                continue
            for method in node.body:
                if isinstance(method, Function):
                    yield from _method_facts(f"{module}:{node.name}", method)


def _method_facts(owner: str, method: Function) -> Iterator[Fact]:
    if not method.name.startswith("__"):
        yield "methods", method.name
    if any(ast.unparse(decorator).startswith("register") for decorator in method.decorator_list):
        yield "rpcs", method.name
        yield f"takes {method.name}", " ".join(parameter.arg for parameter in method.args.args[1:])
    for node in ast.walk(method):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_self(node.value):
            yield f"{'constructs' if method.name == '__init__' else 'sets'} {owner}", node.attr
        match node:
            case ast.Subscript(ast.Name("row_dict"), ast.Constant(key), ast.Store()) if owner.endswith(":RLHFDataset"):
                yield "rows", str(key)
    yield from _calls(method, f"{owner.partition(':')[2]}.{method.name}")


def _sent(facts: set[Fact]) -> Iterator[Fact]:
    """The calls with keywords that fit a worker's method by their names."""
    for subject, parameters in (fact for fact in facts if fact[0].startswith("takes ")):
        name = subject.removeprefix("takes ")
        for call in (item for other, item in facts if other == f"calls {name}" and item.startswith("(")):
            count, *keywords = call[1:-1].split(",")
            if keywords and set(keywords) <= set(parameters.split()[int(count) :]):
                yield f"sends {name}", call


def _registry_facts(module: str, scope: ast.stmt) -> Iterator[Fact]:
    looked_up = {}
    assignments = []
    for node in ast.walk(scope):
        if isinstance(node, ast.ImportFrom) and any(alias.name == "get_reward_manager_cls" for alias in node.names):
            if not node.level and not module.startswith(str(node.module)):
                yield "consults", str(node.module)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            assignments.append((node.targets[0], node.value))
            if registry := REGISTRIES.get(getattr(node.value.func, "attr", getattr(node.value.func, "id", ""))):
                looked_up[ast.unparse(node.targets[0])] = registry
    for target, call in assignments if looked_up else ():
        if registry := looked_up.get(ast.unparse(call.func)):
            if isinstance(target, ast.Tuple):
                yield f"unpacks {registry}", str(len(target.elts))
            if all(word.arg for word in call.keywords):
                words = [str(len(call.args)), *sorted(str(word.arg) for word in call.keywords)]
                yield f"passes {registry}", f"({','.join(words)})"


def _calls(scope: ast.AST, caller: str) -> Iterator[Fact]:
    shapes = {}
    for node in ast.walk(scope):
        if isinstance(node, ast.Call) and isinstance(called := node.func, ast.Attribute):
            if called.attr == "remote" and isinstance(called.value, ast.Attribute):
                called = called.value
            count = sum(not isinstance(argument, ast.Starred) for argument in node.args)
            shapes[called] = ",".join([str(count), *sorted(word.arg for word in node.keywords if word.arg)])
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            is_super = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "super"
            if not is_super:  # which never reaches an override
                yield f"calls {node.attr}", f"{caller if _is_self(node.value) else ''}({shapes.get(node, 0)})"


def _is_self(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id in ("self", "cls")
