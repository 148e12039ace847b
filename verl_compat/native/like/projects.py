"""The maths for a project that starts and drives verl's engine workers itself.

Only what happens inside the workers can be reached. The order of the responses, the advantages and the logged values
stay the project's.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from verl_compat.catalog.maths import INSTALLED, SOURCE_VARIABLE, Maths, maths_of, maths_of_source
from verl_compat.native.like import choice
from verl_compat.native.like.changes import Changes, changes_for, send
from verl_compat.native.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig

_UPDATES = {"actor": "update_actor", "critic": "train_mini_batch"}


def chosen(config: DictConfig, written_for: str) -> Maths | None:
    """None where the installed workers have those maths already."""
    source = os.environ.get(SOURCE_VARIABLE, INSTALLED)
    name = choice.asked_for(config) or maths_of_source(written_for if source == INSTALLED else source).name
    return None if name == INSTALLED or maths_of(name).rules == choice.installed().rules else maths_of(name)


def follow(config: DictConfig, written_for: str, *roles: str) -> None:
    """For the worker groups that this process starts from now on. `config` has verl's sections for `roles`."""
    if maths := chosen(config, written_for):
        # A project may choose another loss for each update, so any rule may bear on it.
        change_new_groups.apply({role: changes_for(config, maths, role, always=True) for role in roles})


@patch("verl.single_controller.ray.base:RayWorkerGroup.spawn")
def change_new_groups(changes: dict[str, Changes], spawn: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The models of a new group are not built yet, so its workers are changed at its first update."""
    groups = spawn(*args, **options)
    for name, group in groups.items():
        for role in (role for role in changes if role in name):
            change_before_update.on(group, group, role, changes[role], name=_UPDATES[role])
    return groups


@patch("verl.single_controller.ray.base:RayWorkerGroup.update_actor")
def change_before_update(group: Any, role: str, changes: Changes, update: Any, *args: Any, **options: Any) -> Any:
    """Changing the workers anew also drops what they noted in the last update, which nobody reads here."""
    send(group, role, changes)
    return update(*args, **options)
