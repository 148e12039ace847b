"""Replaces the parts of a checkpoint, so that the old ones or the new ones are left, whenever it is cut off.

`Workers.save` writes a draft beside the old parts. verl's trainers choose their own paths, so there the old parts are
set aside first. Each step may be repeated, and the hidden folders say how far a save has come. So `recover` can end
what a killed process began, also where each node has a disk of its own.
"""

from __future__ import annotations

import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from verl_compat.checkpoints import anywhere, hf_model, main_weights, other_torch
from verl_compat.cluster import shipping
from verl_compat.installed.protocols import WorkerGroup

Result = TypeVar("Result")
#: Takes a step and its arguments, and runs it on one disk after the other.
Each = Callable[..., list[Any]]

ROLES = ("actor", "critic")
DATA_FILE = "data.pt"
LATEST_FILE = "latest_checkpointed_iteration.txt"
# In these, an empty folder stands for a part that the checkpoint does not have.
DRAFT, _OLD = ".draft", ".old"
#: Their names once the new checkpoint is whole on every disk.
_NEW, _REPLACED = ".new", ".replaced"
#: What verl writes into a role's folder. All else in there is the user's.
_VERL = re.compile(
    r"\w+_world_size_\d+_rank_\d+\.pt|huggingface|lora_adapter|adapter_checkpoint|dist_ckpt|model|optimizer|extra"
    r"|(fsdp_config|transformer_config|ckpt_contents|lora_train_meta|peft_config)\.json"
)
_FINISH_SAVES = "async_calls_finalize_fn_exec"
_REST_SECONDS = 5


class Disks:
    """The disk of each node of the worker groups, and with `here` that of this process."""

    def __init__(self, groups: Iterable[WorkerGroup] = (), *, here: bool = True) -> None:
        self._groups, self._here = list(groups), here
        self._others: list[anywhere.Disk] = []
        self._workers = [worker for group in self._groups for worker in getattr(group, "workers", ())]
        self._nodes = shipping.run_in(self._workers, _node) if self._workers else []
        self._one_of_each_node = list(dict(zip(self._nodes, self._workers, strict=True)).values())

    def each(self, step: Callable[..., Result], *given: object) -> list[Result]:
        """One after the other, since they may all be the same disk."""
        there = [shipping.run_in([worker], lambda _: step(*given))[0] for worker in self._one_of_each_node]
        others = [anywhere.on([disk], step, *given)[0] for disk in self._others]
        return [*there, *others, *([step(*given)] if self._here or not there else [])]

    def add_holders(self, folder: Path) -> None:
        """A save over `folder` must clear the nodes of earlier jobs too, or a rank could later load their shards."""
        nodes = [disk for disk in anywhere.disks() if disk not in (anywhere.HERE, *self._nodes)]
        self._others = [node for node, has in zip(nodes, anywhere.on(nodes, has_roles, folder), strict=True) if has]

    def first(self, step: Callable[..., Result], *given: object, wait: bool = True) -> Result | None:
        """Always in the same process. Without `wait`, a worker that is dead or stuck holds nothing up."""
        if self._here or not self._workers:
            return step(*given)
        results = (shipping.run_in if wait else shipping.start_in)(self._workers[:1], lambda _: step(*given))
        return results[0] if wait else None

    def prepare_to_save(self) -> None:
        if self._workers:
            shipping.run_in(self._workers, hf_model.install)

    def prepare_to_load(self) -> None:
        for install in (other_torch.install, main_weights.install) if self._workers else ():
            shipping.run_in(self._workers, install)

    def await_background_saves(self) -> None:
        for group in self._groups:
            if hasattr(group, _FINISH_SAVES):
                getattr(group, _FINISH_SAVES)(blocking=True)

    def are_at_rest(self) -> bool:
        """Whether no worker can still be writing. When one rank fails, the others go on or wait for it."""
        import ray

        if any(hasattr(group, _FINISH_SAVES) for group in self._groups):
            return False
        calls = [worker.__ray_ready__.remote() for worker in self._workers]
        return not calls or not ray.wait(calls, num_returns=len(calls), timeout=_REST_SECONDS)[1]


def is_written(folder: Path) -> bool:
    """Whether a trainer's save came to its end. data.pt is its last file, unless Megatron saves in the background."""
    shards = {file.parent for role in ROLES for file in folder.glob(f"{role}/**/dist_ckpt/*")}
    return zipfile.is_zipfile(folder / DATA_FILE) and all(any(part.glob("*metadata*")) for part in shards)


def has_roles(folder: Path) -> bool:
    return any((folder / role).is_dir() for role in ROLES)


def has_leftovers(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in (_OLD, _NEW, _REPLACED))


def is_cut_off(folder: Path) -> bool:
    """Whether the folder is unfit to be read before `recover`."""
    return anywhere.exists(folder / _NEW) or is_undecided(folder)


def is_undecided(folder: Path) -> bool:
    return anywhere.exists(folder / _OLD) and not any(anywhere.each(_is_decided, folder))


def set_aside_under(root: Path) -> list[Path]:
    """The checkpoints whose old parts are aside on some disk."""
    return [old.parent for old in anywhere.find(root, f"global_step_*/{_OLD}")]


def begin_draft(folder: Path) -> None:
    for role in ROLES:
        (folder / DRAFT / role).mkdir(parents=True, exist_ok=True)


def set_aside(folder: Path, files: Iterable[str]) -> None:
    (folder / _OLD).mkdir(parents=True, exist_ok=True)
    # data.pt goes first, so that one in its place can only be new.
    for name in (DATA_FILE, *ROLES, *files):
        if os.path.lexists(aside := folder / _OLD / name):
            continue
        if os.path.lexists(folder / name):
            (folder / name).rename(aside)
        else:
            aside.mkdir()


def keep_new(folder: Path, each: Each) -> None:
    # No disk finishes before all have decided, so a cut leaves the decision on one of them.
    each(_decide, folder)
    each(_finish, folder)


def keep_old(folder: Path) -> None:
    """Call this only when no worker writes into the folder any more."""
    _put_in_place(folder / _OLD)
    remove(folder / DRAFT)


def recover(folder: Path, each: Each) -> None:
    if any(each(_is_decided, folder)):
        keep_new(folder, each)
    else:
        each(keep_old, folder)


def recover_here(folder: Path) -> None:
    """When the workers may be dead. A decision for the new checkpoint stays: the other disks must learn of it."""
    if (folder / _OLD).is_dir() and not _is_decided(folder):
        keep_old(folder)


def remove(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _is_decided(folder: Path) -> bool:
    if (folder / _NEW).is_dir() or (folder / _REPLACED).is_dir():
        return True
    return (folder / _OLD / DATA_FILE).exists() and is_written(folder)


def _decide(folder: Path) -> None:
    for before, after in ((DRAFT, _NEW), (_OLD, _REPLACED)):
        if (folder / before).is_dir():
            (folder / before).rename(folder / after)


def _finish(folder: Path) -> None:
    _put_in_place(folder / _NEW)
    for role in ROLES:
        _move_users_files(folder / _REPLACED / role, folder / role)
    remove(folder / _REPLACED)


def _put_in_place(source: Path) -> None:
    if not source.is_dir():
        return
    places = {part: source.with_name(part.name) for part in source.iterdir()}
    # All go before any comes, so that even a reader who knows nothing of this never finds a mixture.
    for part, place in places.items():
        _move_users_files(place, part)
        remove(place)
    for part, place in places.items():
        if _is_folder(part) and not any(part.iterdir()):
            part.rmdir()
        else:
            part.rename(place)
    source.rmdir()


def _move_users_files(source: Path, target: Path) -> None:
    for file in list(source.iterdir()) if _is_folder(source) else ():
        if not _VERL.fullmatch(file.name) and not os.path.lexists(target / file.name):
            target.mkdir(exist_ok=True)
            shutil.move(file, target / file.name)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _node(_: object) -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())
