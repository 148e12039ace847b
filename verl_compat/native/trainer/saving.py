"""Keeps the latest checkpoint whole, whenever a save is cut off."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.native import saved_models
from verl_compat.native.resuming import LATEST_FILE

if TYPE_CHECKING:
    from omegaconf import DictConfig

_LIMITS = {"actor": "max_actor_ckpt_to_keep", "critic": "max_critic_ckpt_to_keep"}
_OLD_LIMIT = "remove_previous_ckpt_in_save"


def guard(trainer: Any, uninterrupted: Callable[[], AbstractContextManager[None]]) -> None:
    """Wrap the save of verl's own class, which every caller reaches. The process is ours."""
    owners = (cls for cls in type(trainer).__mro__ if "_save_checkpoint" in vars(cls))
    owner: Any = next(cls for cls in owners if cls.__module__.startswith("verl."))
    save = owner._save_checkpoint
    saved: list[Path] = []

    def save_whole(native: Any) -> None:
        number = getattr(native, "current_param_version", native.global_steps)
        folder = Path(native.config.trainer.default_local_dir, f"global_step_{number}")
        with uninterrupted(), _keeping_latest(folder), _keeping_two(native.config.trainer) as single:
            save(native)
            saved_models.make_portable(folder)
            # A save that goes on in the background is not the latest yet.
            if _latest(folder) == folder:
                for earlier in set(saved) - {folder}:
                    for role in single:
                        shutil.rmtree(earlier / role, ignore_errors=True)
                saved.clear()
            saved.append(folder)

    owner._save_checkpoint = save_whole


@contextmanager
def _keeping_latest(folder: Path) -> Iterator[None]:
    """The file that names the latest checkpoint must not name `folder` until that is written."""
    latest = _latest(folder)
    if latest == folder:
        # It is from another run, and about to be overwritten.
        others = [file.parent for file in folder.parent.glob("global_step_*/data.pt")]
        earlier = [other for other in others if 0 <= _number(other) < _number(folder) and (other / "actor").is_dir()]
        _set_latest(folder, latest := max(earlier, key=_number, default=None))
    try:
        yield
    except BaseException:
        # verl empties the file before it writes the new number.
        if _latest(folder) is None:
            _set_latest(folder, latest)
        raise


@contextmanager
def _keeping_two(trainer: DictConfig) -> Iterator[list[str]]:
    """With a limit of one, verl removes the latest checkpoint before the next is whole. Yields the roles with it."""
    before = {key: trainer[key] for key in (*_LIMITS.values(), _OLD_LIMIT) if key in trainer}
    single = [role for role, key in _LIMITS.items() if before.get(key) == 1 or before.get(_OLD_LIMIT)]
    trainer.update({_LIMITS[role]: 2 for role in single} | ({_OLD_LIMIT: False} if _OLD_LIMIT in before else {}))
    try:
        yield single
    finally:
        trainer.update(before)


def _latest(beside: Path) -> Path | None:
    file = beside.with_name(LATEST_FILE)
    number = file.read_text().strip() if file.is_file() else ""
    return beside.with_name(f"global_step_{number}") if number else None


def _set_latest(beside: Path, latest: Path | None) -> None:
    if latest is None:
        beside.with_name(LATEST_FILE).unlink(missing_ok=True)
    else:
        beside.with_name(LATEST_FILE).write_text(str(_number(latest)))


def _number(folder: Path) -> int:
    number = folder.name.removeprefix("global_step_")
    return int(number) if number.isdigit() else -1
