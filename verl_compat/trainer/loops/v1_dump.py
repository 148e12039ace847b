"""Puts the entries of a reward's dict into the v1 trainer's `trainer.rollout_data_dir`, as the other trainers do."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from verl_compat.installed import traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from transfer_queue import KVBatchMeta

    from verl_compat.installed.protocols import Batch, Original, VerlTrainer


def add_reward_columns(trainer: VerlTrainer) -> None:
    """Any other trainer is left as it is."""
    is_v1 = hasattr(trainer, "replay_buffer") and hasattr(trainer, "_log_rollout_data")
    if is_v1 and trainer.config.trainer.get("rollout_data_dir"):
        late: list[str] = []
        _note_late_columns.apply(late)
        _read_reward_columns.on(trainer, trainer, late)


@patch("verl.experimental.reward_loop.reward_loop:RewardLoopManager.compute_rm_score", when=traits.V1_TRAINER)
def _note_late_columns(names: list[str], score: Original, *args: object, **options: object) -> Batch:
    """With a reward model on its GPUs, the v1 trainer stores each entry as a field, and does not keep their names."""
    scored = score(*args, **options)
    names[:] = scored.meta_info.get("reward_extra_keys", ())
    return scored


@patch("verl.trainer.ppo.v1.trainer_base:PPOTrainer._log_rollout_data", when=traits.V1_TRAINER)
def _read_reward_columns(
    trainer: VerlTrainer, late: list[str], log: Original, batch: KVBatchMeta, *args: object, **options: object
) -> object:
    """The v1 trainer does not read the entries of the reward's dict for its dump."""
    from verl_compat.trainer.loops import v1_batch

    columns = {name: dict(zip(batch.keys, rows, strict=True)) for name, rows in v1_batch.rewards(batch, late).items()}
    with _dump_reward_columns.on(trainer, columns):
        return log(batch, *args, **options)


@patch("verl.trainer.ppo.v1.trainer_base:PPOTrainer._dump_generations", when=traits.V1_TRAINER)
def _dump_reward_columns(columns: dict[str, dict[str, object]], dump: Original, **options: Any) -> object:
    """The v1 trainer gives it only each response's key, as `uid`. It fails on a value that JSON does not have."""
    own = options.pop("reward_extra_infos_dict")
    added = {name: [column[key] for key in own["uid"]] for name, column in columns.items()}
    text = json.dumps(added, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return dump(reward_extra_infos_dict={**json.loads(text), **own}, **options)
