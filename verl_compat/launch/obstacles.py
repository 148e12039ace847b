"""Whether a program needs an older release's contracts, and what in it they do not cover. It needs no verl."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from verl_compat import legacy_api
from verl_compat.adapter_paths import PROJECTS
from verl_compat.aliases import contracts
from verl_compat.aliases.resolve import resolves_on
from verl_compat.catalog import history
from verl_compat.catalog.stable_names import RECIPE
from verl_compat.check.findings import Finding
from verl_compat.check.output import shown
from verl_compat.check.survey import Request, survey
from verl_compat.installed.source import Source
from verl_compat.launch.program_files import ProgramFiles
from verl_compat.legacy_api import internals

#: The program keeps its config, whose translation is checked when Hydra has composed it.
CONFIG_RULES = (
    *("config-read", "named-key", "missing-config", "search-path", "override-prefix"),
    *("moved-key", "removed-key", "inert-key", "invalid-value", "changed-meaning"),
)
#: These warnings are of changes that raise no error, so they stop a job too.
_SILENT_RULES = ("changed-contract", "uncalled-override", "shifted-argument")
_ROW_FIELDS = (
    *("input_ids", "attention_mask", "position_ids", "raw_prompt_ids", "full_prompts"),
    # Trainers look for these first, and the dataset refuses the models that would have them.
    *("multi_modal_data", "multi_modal_inputs"),
)
#: A trainer calls these only under a setting that the translation refuses.
_BEHIND_A_SWITCH = ("compute_rm_score", "dump_memory_snapshot")
_OLD_REGISTRY = "verl.workers.reward_manager.registry.register"
#: Programs that use these are written for the installed verl's own config, or have trainers that have no adapter.
_NOT_OLDER = (
    "verl_compat",
    "verl_compat_adapters",
    *(f"verl.experimental.{name}" for name in ("separation", "fully_async_policy", "one_step_off_policy")),
)
_SETTERS = ("setattr", "patch.object")
_STARTERS = ("verl.trainer.main_ppo", "verl.trainer.ppo.ray_trainer.RayPPOTrainer")


class Assessment(NamedTuple):
    needs_contracts: bool
    #: What stops the job even with them, each with its file, its line and the next step.
    obstacles: list[str]
    #: The calls that synced the weights on the older release, and would not without its contracts.
    stale_weights: list[str]
    #: The obstacles that are imports at the top of a file, so that the file cannot be loaded.
    failing_imports: list[str]
    #: What would mean something else, or fail, if the program did not get the contracts.
    changed: list[str]


def assess(files: ProgramFiles, source: str, target: str, *, has_own_config: bool, divides_losses: bool) -> Assessment:
    """`divides_losses` says that the job's maths divide an older policy loss among the micro-batches."""
    findings = survey(files.trees, Request(frozenset([target]), since=source)).findings
    serious = [one for one in findings if one.severity == "error" or one.rule in _SILENT_RULES]
    left = [one for one in serious if one.rule not in CONFIG_RULES and not aliases_absorb(one, target)]
    absorbed = [one for one in left if contracts_absorb(one, source)]
    subclasses = [*_in_subclasses(files, source), *_in_patches(files, source)]
    obstacles = [*subclasses, *(_worded(one) for one in left if one not in absorbed)]
    too_large = [] if divides_losses else list(_in_policy_losses(files))
    obstacles += too_large
    is_needed = any(not one.subject.startswith("verl.trainer.main_ppo.") for one in absorbed)
    is_needed = is_needed or (has_own_config and files.imports_any(*_STARTERS)) or _has_own_trainer(files)
    generating = [one for one in left if one.subject.endswith("generate_sequences") and one.rule != "missing-member"]
    stale = [] if not generating or _syncs_itself(files) else list(map(_worded, generating))
    uses_alias = files.imports_any(RECIPE) and not any(RECIPE.partition(".")[2] in file.parts for file in files.trees)
    failing = [_worded(one) for one in left if one not in absorbed and _is_top_import(one, files)]
    is_older = not uses_alias and not files.imports_any(*_NOT_OLDER)
    changed = [
        _worded(one)
        for one in (left if is_older and not has_adapter(files) else ())
        if (one in absorbed or one.rule in _SILENT_RULES) and not one.subject.startswith("verl.trainer.main_ppo.")
    ]
    return Assessment(is_needed and is_older, obstacles, stale, failing, changed + too_large)


def has_adapter(files: ProgramFiles) -> bool:
    """Whether it is a program of rllm or Trinity, whose adapters answer for what has changed."""
    return files.imports_any(*PROJECTS)


def drives_workers(files: ProgramFiles) -> bool:
    """Whether it calls verl's workers with no trainer that our stages could host."""
    nodes = (node for tree in files.trees.values() for node in ast.walk(tree))
    has_fit = any(isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == "fit" for node in nodes)
    is_reached = has_fit or has_adapter(files) or files.imports_any(*_STARTERS, *_NOT_OLDER)
    return files.imports_any("verl.single_controller") and not is_reached


def _has_own_trainer(files: ProgramFiles) -> bool:
    """Only on the older trainer can it have the maths of its release."""
    bases = (
        _origin(tree, base)
        for tree in files.trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        for base in node.bases
    )
    return files.imports_any(_STARTERS[1]) or "verl.trainer.main_ppo:TaskRunner" in bases


def _is_top_import(finding: Finding, files: ProgramFiles) -> bool:
    tree = files.trees.get(finding.path)
    imports = (node for node in (tree.body if tree else ()) if isinstance(node, ast.Import | ast.ImportFrom))
    return any(node.lineno <= finding.line <= (node.end_lineno or 0) for node in imports)


def contracts_absorb(finding: Finding, source: str) -> bool:
    subject = finding.subject
    if not subject.startswith("verl."):
        fields = _ROW_FIELDS if Source(source).tokenizes_rows else ()
        return subject in (*fields, *_BEHIND_A_SWITCH) or subject in _members("roles", "RoleGroup")
    if subject == _OLD_REGISTRY:
        return Source(source).scores_in_trainer
    path = history.to_path(subject) or ""
    module, _, qualified = path.partition(":")
    name, _, member = qualified.partition(".")
    if not name:
        return contracts.lie_within(module, source)
    contract = contracts.find(f"{module}:{name}", source)
    return contract is not None and (not member or member in _members(contract.adapter, name))


def _syncs_itself(files: ProgramFiles) -> bool:
    nodes = (node for tree in files.trees.values() for node in ast.walk(tree))
    return any(isinstance(node, ast.Attribute) and node.attr in ("update_weights", "sync_weights") for node in nodes)


def aliases_absorb(finding: Finding, target: str) -> bool:
    path = history.to_path(finding.subject) if finding.rule in ("missing-module", "missing-name") else None
    return path is not None and resolves_on(path, target)


@cache
def _members(adapter: str, name: str) -> set[str]:
    """Read from the adapter's source, since importing it needs verl."""
    tree = ast.parse(Path(legacy_api.__file__).with_name(f"{adapter}.py").read_bytes())
    members = set()
    for cls in (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name):
        members |= internals.defined_in(cls)
    return members


def _in_subclasses(files: ProgramFiles, source: str) -> Iterator[str]:
    classes = [
        (file, node, {_origin(tree, base) for base in node.bases})
        for file, tree in files.trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]
    for file, node, bases in classes:
        adapters = {one.adapter for path in bases if path and (one := contracts.find(path, source))}
        if "workers" in adapters:
            for line, problem in sorted(internals.reaches(node, source))[:1]:
                yield f"{shown(file)}:{line}: {problem}. {internals.ADVICE}"
        elif "rollout" in adapters or any(path and path.endswith(":AsyncLLMServerManager") for path in bases):
            yield (
                f"{shown(file)}:{node.lineno}: {node.name} extends a manager whose internals have changed. "
                "Write an agent loop with verl_compat.register_agent_loop."
            )


def _in_patches(files: ProgramFiles, source: str) -> Iterator[str]:
    """A patch of a legacy worker would land on its stand-in, and nothing would call it."""
    for file, tree in files.trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                owner = node.value
            elif isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(_SETTERS):
                owner = node.args[0]
            else:
                continue
            path = None if ast.unparse(owner).startswith("self") else _origin(tree, owner)
            contract = contracts.find(path, source) if path else None
            if (contract and contract.adapter == "workers") or path in contracts.LEGACY_MODULES:
                yield f"{shown(file)}:{node.lineno}: This patches a legacy worker. {internals.ADVICE}"


def _origin(tree: ast.Module, base: ast.expr) -> str | None:
    """The path in verl that a name was imported from."""
    first, dot, rest = ast.unparse(base).partition(".")
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in (alias for alias in node.names if (alias.asname or alias.name) == first):
                return history.to_path(f"{prefix}{alias.name}{dot}{rest}") if "verl" in prefix + alias.name else None
    return history.to_path(first + dot + rest) if first == "verl" else None


def _in_policy_losses(files: ProgramFiles) -> Iterator[str]:
    for file, tree in files.trees.items():
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            is_loss = any("register_policy_loss" in ast.unparse(decorator) for decorator in node.decorator_list)
            if is_loss and "global_batch_info" not in ast.unparse(node):
                yield (
                    f"{shown(file)}:{node.lineno}: {node.name} averages over one micro-batch, and the engine workers "
                    "add micro-batches up, so its gradient would be too large. "
                    "Pass **config.global_batch_info to agg_loss, or use verl_compat.register_policy_loss."
                )


def _worded(finding: Finding) -> str:
    return f"{shown(finding.path)}:{finding.line}: {finding.message}"
