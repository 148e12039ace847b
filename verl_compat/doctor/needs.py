"""What verl's modules need from other packages: read from their source, and tried in a process of its own."""

from __future__ import annotations

import ast
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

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
#: Each module that pictures need, and its package. verl declares neither for a plain install.
PICTURE_MODULES = {"torchvision": "torchvision", "qwen_vl_utils": "qwen-vl-utils"}
_SECONDS = 600  # a cold import over a network file system takes minutes


class Trial(NamedTuple):
    #: For each module, None if it imported, or else why not.
    errors: dict[str, str | None]
    #: None if torch did not import.
    gpus: int | None


def picture_notes(trial: Trial) -> Iterator[str]:
    """`trial` has tried `PICTURE_MODULES`. A job with only text needs none of them, so these are no faults."""
    errors = {package: error for module, package in PICTURE_MODULES.items() if (error := trial.errors[module])}
    missing = [package for module, package in PICTURE_MODULES.items() if package in errors and not find_spec(module)]
    if missing:
        yield f"Pictures need {' and '.join(missing)}, which a job with only text can do without."
    # qwen-vl-utils imports torchvision, and fails with it.
    if errors and (first := next(iter(errors))) not in missing:
        yield f"Pictures need {first}, which does not import: {errors[first]}"
    if "torchvision" in errors:
        yield "Install the torchvision that was built for this torch, from the same index, or pip may replace torch."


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


def try_imports(modules: list[str]) -> Trial:
    with TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        results.touch()
        # Our own search path, and not the current folder, so that the child finds the verl that we found.
        search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
        start = "import sys; del sys.path[0]; from verl_compat.doctor.needs import _child; _child(*sys.argv[1:])"
        try:
            child = subprocess.run(
                [sys.executable, "-c", start, results, *modules],
                env={**os.environ, "PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
            )
            ending = f"Python died with status {child.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"no end after {_SECONDS} s"
        found = dict(map(json.loads, results.read_text("utf-8").splitlines()))
    waiting = [module for module in modules if module not in found]
    if waiting:
        found[waiting[0]] = f"{ending} while importing {waiting[0]}"
        # verl's modules would die in the same way. Another package must not get the blame.
        same = [module for module in waiting if module.partition(".")[0] == waiting[0].partition(".")[0]]
        found.update(dict.fromkeys(same, found[waiting[0]]))
        if others := [module for module in waiting if module not in same]:
            rest = try_imports(others)
            found.update(rest.errors, gpus=rest.gpus)
    return Trial({module: found[module] for module in modules}, found.get("gpus"))


def _child(results: str, *modules: str) -> None:
    with open(results, "w", buffering=1, encoding="utf-8") as file:
        for module in modules:
            try:
                import_module(module)
                outcome = None
            except Exception as error:
                outcome = " ".join(f"{type(error).__name__}: {error}".split())
            print(json.dumps([module, outcome]), file=file)
        if torch := sys.modules.get("torch"):
            print(json.dumps(["gpus", torch.cuda.device_count()]), file=file)
