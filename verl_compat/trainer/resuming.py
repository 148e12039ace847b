"""Looks at the checkpoint that a job would resume from, before its workers have spent minutes starting."""

from pathlib import Path

from omegaconf import DictConfig

import verl_compat
from verl_compat import probes
from verl_compat.errors import ConfigError

_SPLIT_LAYOUT = "verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager._raise_for_old_layout"


def refuse_old_megatron_layout(config: DictConfig) -> None:
    folder = _checkpoint(config.trainer)
    if folder is None or not probes.exists(_SPLIT_LAYOUT):
        return
    for role in (folder / "actor", folder / "critic"):
        if any(role.glob("dist_ckpt/*")) and not any(
            (role / part).is_dir() for part in ("model", "optimizer", "extra")
        ):
            raise ConfigError(
                f"{role} has the Megatron layout of verl 0.8.0 and earlier, which {verl_compat.detect().version} "
                "cannot load. Convert it with scripts/migrate_megatron_checkpoint_layout.py from verl's "
                "repository, or set trainer.resume_mode=disable."
            )


def _checkpoint(trainer: DictConfig) -> Path | None:
    if trainer.resume_mode == "resume_path" and trainer.resume_from_path:
        return Path(trainer.resume_from_path)
    latest = Path(trainer.default_local_dir, "latest_checkpointed_iteration.txt")
    if trainer.resume_mode == "auto" and latest.is_file():
        return latest.with_name(f"global_step_{latest.read_text().strip()}")
    return None
