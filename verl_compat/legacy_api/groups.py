"""Starts engine workers where a trainer asks for legacy ones, and hands out their groups in the older shape."""

from __future__ import annotations

import ast
import copy
import inspect
import linecache
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig
from verl.single_controller.ray import base
from verl.utils.config import omega_conf_to_dataclass
from verl.workers import engine_workers

from verl_compat.checkpoints import output_folder
from verl_compat.errors import UnavailableError
from verl_compat.installed import source
from verl_compat.job_config.settling import checked_copy
from verl_compat.legacy_api import internals, older_config, workers
from verl_compat.legacy_api.absent import Absent
from verl_compat.legacy_api.roles import Role, RoleGroup, Team
from verl_compat.maths import trainer as maths_trainer
from verl_compat.trainer import hosting
from verl_compat.workers import engine, groups as workers_groups

_OURS = (workers.ActorRolloutRefWorker, workers.CriticWorker)
_TRAINING = (engine_workers.ActorRolloutRefWorker, workers.CriticWorker)


def create_colocated_worker_cls(class_dict: dict[str, base.RayClassWithInitArgs]) -> base.RayClassWithInitArgs:
    """Workers of the program's own making pass through as they are."""
    roles, classes = {}, dict(class_dict)
    has_trainer = hosting.host_caller(_settle_for_trainer)
    for key, asked in class_dict.items():
        if issubclass(worker := _class_of(asked), Absent):
            worker.refuse()
        if issubclass(worker, _TRAINING):
            roles[key], classes[key] = _as_engine_worker(asked, has_trainer)
    colocated = base.create_colocated_worker_cls(classes)
    colocated.older_roles = roles
    return colocated


class RayWorkerGroup(base.RayWorkerGroup):
    def __new__(
        cls,
        resource_pool: object = None,
        ray_cls_with_init: base.RayClassWithInitArgs | None = None,
        *args: object,
        **options: object,
    ) -> Any:
        if resource_pool is None or ray_cls_with_init is None:
            return super().__new__(cls)
        if not issubclass(_class_of(ray_cls_with_init), (*_TRAINING, Absent)):
            return super().__new__(cls)
        # One role with processes of its own is the same as a colocated group of one.
        alone = create_colocated_worker_cls({"only": ray_cls_with_init})
        return cls(resource_pool, alone, *args, **options).spawn(["only"])["only"]

    def spawn(self, prefix_set: Iterable[str]) -> dict[str, object]:
        groups = super().spawn(prefix_set)
        roles = {key: role for key, role in getattr(self.ray_cls_with_init, "older_roles", {}).items() if key in groups}
        if not roles:
            return groups
        for role in roles.values():
            if role.config is not None:
                workers_groups.before_models(self, role.config)
                break
        team = Team.with_room_for(roles.values())
        return groups | {key: RoleGroup(groups[key], role, team, self.resource_pool) for key, role in roles.items()}


def _settle_for_trainer(older: DictConfig) -> DictConfig:
    hosting.refuse(*hosting.unread_keys(older))
    # The trainer saves by its own config.
    output_folder.settle(older)
    config = checked_copy(older_config.translated(older), resumes=True)
    maths_trainer.install(config)
    return config


def _class_of(asked: base.RayClassWithInitArgs) -> type:
    return getattr(asked.cls, "__ray_actor_class__", asked.cls)


def _as_engine_worker(asked: base.RayClassWithInitArgs, resumes: bool) -> tuple[Role, base.RayClassWithInitArgs]:
    worker = _class_of(asked)
    _refuse_internals(worker)
    arguments = dict(zip(("config", "role"), asked.args, strict=False), **asked.kwargs)
    older, changed = arguments["config"], copy.copy(asked)
    if issubclass(worker, workers.CriticWorker):
        whole = older_config.whole(older) if older_config.is_older(older) else None
        config = None if whole is None else checked_copy(older_config.translated(whole), resumes=resumes)
        critic = older if config is None else omega_conf_to_dataclass(config.critic)
        role, arguments["config"] = Role("critic", config, critic=critic), engine.value_worker(critic)
    else:
        if arguments["role"] == "rollout":
            raise UnavailableError("A worker that only generates has no adapter. Use verl_compat.Rollout.create.")
        older = older_config.whole(older)
        config = checked_copy(older_config.translated(older), resumes=resumes)
        role = Role(arguments["role"], config, is_sync=older_config.is_sync(older), older=older)
        # A copy, since a reference worker renames keys in its section.
        arguments["config"] = copy.deepcopy(config.actor_rollout_ref)
    changed.args, changed.kwargs = asked.args[2:], arguments
    return role, changed


def _refuse_internals(worker: type) -> None:
    """`verl-compat run` looks for these before it starts. `aliases.install` has only this."""
    for subclass in worker.__mro__:
        methods = [inspect.unwrap(member) for member in vars(subclass).values() if inspect.isfunction(member)]
        codes = [method.__code__ for method in methods if method.__qualname__.startswith(f"{subclass.__qualname__}.")]
        if not issubclass(subclass, _OURS) or not codes or subclass.__module__ == workers.__name__:
            continue
        # By its methods' file, since a class that came through Ray from a script has no module to look in.
        file = codes[0].co_filename
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.ClassDef) and node.lineno <= codes[0].co_firstlineno <= (node.end_lineno or 0):
                for line, problem in internals.reaches(node, source.current().release):
                    raise UnavailableError(source.or_keep(f"{file}:{line}: {problem}. {internals.ADVICE}"))
