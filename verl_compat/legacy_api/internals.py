"""Finds where a subclass depends on the internals of a legacy worker, which the engine workers do not share."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from verl_compat.catalog.stored import api

ADVICE = (
    "The engine workers that stand in for it have other internals. Move this to a subclass of "
    "verl.workers.engine_workers.ActorRolloutRefWorker or TrainingWorker, or to verl_compat.register_policy_loss."
)
_HOOKS = ("__init__", "init_model")
_SHARED = {*_HOOKS, "rank", "world_size", "role", "_is_actor", "_is_rollout", "_is_ref"}
_LEGACY = [
    f"verl.workers.{backend}_workers:{name}"
    for backend in ("fsdp", "megatron")
    for name in ("AsyncActorRolloutRefWorker", "CriticWorker")
]


def reaches(subclass: ast.ClassDef, source: str) -> Iterator[tuple[int, str]]:
    """Each line that overrides or uses more than the two kinds of worker share, and what it does."""
    methods = [node for node in subclass.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    for method in methods:
        if method.name not in _HOOKS and any(api(source).find(f"{worker}.{method.name}") for worker in _LEGACY):
            yield method.lineno, f"{subclass.name} overrides {method.name} of a legacy worker"
        elif method.name == "init_model" and not _calls_base(method):
            yield method.lineno, f"{subclass.name} builds the models of a legacy worker itself"
    own = defined_in(subclass)
    for use in _of_self(subclass):
        # Setting one of these would replace a part of the engine worker.
        if use.attr in ("actor", "ref", "critic", "rollout", "config", "engine") or use.attr not in own | _SHARED:
            yield use.lineno, f"{subclass.name} uses self.{use.attr} of a legacy worker"


def _calls_base(method: ast.AST) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "init_model" for node in ast.walk(method))


def defined_in(cls: ast.ClassDef) -> set[str]:
    """Its methods, its class attributes, and what it sets on `self`."""
    names = {use.attr for use in _of_self(cls) if isinstance(use.ctx, ast.Store)}
    for member in cls.body:
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(member.name)
        else:
            names |= {n.id for n in ast.walk(member) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return names


def _of_self(cls: ast.ClassDef) -> Iterator[ast.Attribute]:
    for node in ast.walk(cls):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()"):
            yield node
