"""What verl expects of the functions and classes that a project registers with it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from verl_compat.catalog import KNOWN_RELEASES, config_keys, decisions, span, usage
from verl_compat.catalog.source import function_spec
from verl_compat.check.absence import dotted
from verl_compat.check.python.context import Context
from verl_compat.check.python.signatures import mismatch, parse_spec
from verl_compat.check.python.values import Function, Named, Values

_OLD_REGISTRY = "verl.workers.reward_manager.registry:register"


def check(context: Context, decorator: ast.Call, registries: Values, node: Function | ast.ClassDef) -> None:
    for release, registry in registries.items():
        if not isinstance(registry, Named):
            continue
        if registry.symbol.path == _OLD_REGISTRY:
            _check_reward_manager(context, decorator, release)
        elif isinstance(node, Function):
            _check_function(context, node, registry, release)


def _check_function(context: Context, node: Function, registry: Named, release: str) -> None:
    name, subject = registry.symbol.path.partition(":")[2], dotted(registry.path)
    wanted = usage.unpacked(name, release)
    returns = list(_returns(node)) if wanted else []
    sizes = {_size(statement.value) for statement in returns}
    if sizes and None not in sizes and wanted not in sizes:
        problem = f"`{node.name}` returns {min(filter(None, sizes))} values, and verl unpacks {wanted}"
        context.report("broken-contract", returns[0], subject, [release], problem, decisions.ADVICE.get(name, ""))
    calls = usage.passed_to(name, release) if len(node.decorator_list) == 1 else []
    for call in calls:
        # Where the backends differ, an argument that one of them leaves out may be needed by the one in use.
        if fault := mismatch(parse_spec(function_spec(node), False), call.positional, call.keywords, len(calls) == 1):
            advice = f"verl passes {', '.join(call.keywords)}."
            problem = f"`{node.name}` {fault}, so verl's call fails"
            context.report("override-arguments", node, subject, [release], problem, advice)


def _check_reward_manager(context: Context, decorator: ast.Call, release: str) -> None:
    looking = [other for other in KNOWN_RELEASES if usage.is_consulted(_OLD_REGISTRY.partition(".registry")[0], other)]
    # 0.7.0 looks there, and by default also needs the manager in its reward loop's registry.
    if release not in looking or config_keys.defaults(release).get("reward_model.use_reward_loop"):
        context.report(
            "broken-contract",
            decorator,
            dotted(_OLD_REGISTRY),
            [release],
            "verl's reward loop does not look in the registry of verl.workers.reward_manager",
            f"The trainer does on {span(looking)}. Subclass RewardManagerBase and write run_single, and register it "
            "with verl.experimental.reward_loop.reward_manager.register.",
            unless=lambda: any(map(context.project.mentions, ("get_reward_manager_cls", "def run_single"))),
        )


def _returns(node: ast.AST) -> Iterator[ast.Return]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, ast.expr | Function | ast.ClassDef):
            yield from _returns(child)


def _size(value: ast.expr | None) -> int | None:
    is_plain = isinstance(value, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in value.elts)
    return len(value.elts) or None if isinstance(value, ast.Tuple) and is_plain else None
