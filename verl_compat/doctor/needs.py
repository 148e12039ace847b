"""What verl's modules need from other packages, read from their source.

An import stops at its first fault. Reading finds all of them at once, the ones that verl never declared too.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

from verl_compat.catalog import neighbours
from verl_compat.catalog.neighbours import CORE, NEIGHBOURS, Need
from verl_compat.catalog.source import SourceTree

KEY_MODULES = (
    "verl",
    "verl.trainer.main_ppo",
    "verl.trainer.ppo.ray_trainer",
    "verl.trainer.ppo.v1",
    "verl.experimental.agent_loop",
    "verl.experimental.separation.ray_trainer",
    "verl.experimental.fully_async_policy.fully_async_main",
    "verl.checkpoint_engine",
    "verl.workers.fsdp_workers",
    "verl.workers.engine_workers",
)
#: The modules that a job loads once it chooses an engine.
_ENGINE_MODULES = {
    "vllm": ("verl.workers.rollout.vllm_rollout.vllm_async_server",),
    "sglang": (
        "verl.workers.rollout.sglang_rollout.sglang_rollout",
        "verl.workers.rollout.sglang_rollout.async_sglang_server",
    ),
    "megatron-core": ("verl.workers.megatron_workers", "verl.workers.engine.megatron"),
}


def needs_of(tree: SourceTree, engines: Iterable[str] = _ENGINE_MODULES) -> list[Need]:
    """Each package that the key modules import, and each name that they or an engine take from a neighbour."""
    found: dict[str, Need] = {}
    for part, modules in ((CORE, KEY_MODULES), *((name, _ENGINE_MODULES.get(name, ())) for name in engines)):
        for name, module in foreign_imports(tree, filter(tree.has_module, modules)).items():
            owner = neighbours.owner(name)
            if part == CORE and "|" not in name:
                package = name.partition(".")[0]
                found.setdefault(package, Need(CORE, package, module))
            if owner in NEIGHBOURS and part in (CORE, owner):
                found.setdefault(name, Need(part, name, module))
    return list(found.values())


def foreign_imports(tree: SourceTree, modules: Iterable[str]) -> dict[str, str]:
    """Each dotted name outside verl that importing ``modules`` cannot do without, and a module that wants it.

    Where verl tries one name and then another, they are joined by ``|``.
    """
    wanted_by: dict[str, str] = {}
    queue = list(modules)
    for module in queue:
        for name in (module.rpartition(".")[0], *_unguarded_imports(tree, module)):
            package = name.partition(".")[0]
            if package == "verl":
                queue += [name] if name not in queue and tree.has_module(name) else []
            elif package and package not in sys.stdlib_module_names:
                wanted_by.setdefault(name, module)
    return wanted_by


def _unguarded_imports(tree: SourceTree, module: str) -> Iterator[str]:
    file = tree.file(module)
    if file is None:
        return
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return  # the trial import reports a damaged file
    for node in body:
        yield from (name for _, name in _imported(node, module, file))
        if isinstance(node, ast.Try) and len(node.handlers) == 1:
            first, second = (
                {bound: name for statement in block for bound, name in _imported(statement, module, file) if bound}
                for block in (node.body, node.handlers[0].body)
            )
            yield from (f"{name}|{second[bound]}" for bound, name in first.items() if bound in second)


def _imported(node: ast.stmt, module: str, file: Path) -> Iterator[tuple[str, str]]:
    """The name that an import binds, if any, and the dotted name that it needs."""
    if isinstance(node, ast.Import):
        yield from ((alias.asname or "", alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        package = module if file.name == "__init__.py" else module.rpartition(".")[0]
        source = resolve_name("." * node.level + (node.module or ""), package)
        yield "", source
        yield from ((a.asname or a.name, f"{source}.{a.name}") for a in node.names if a.name != "*")
