"""Looks at the checkpoint that a job would resume from, before its workers have spent minutes starting."""

from pathlib import Path

from omegaconf import DictConfig

from verl_compat.detection import detect
from verl_compat.errors import ConfigError
from verl_compat.native import traits


def refuse_old_megatron_layout(config: DictConfig) -> None:
    folder = _checkpoint(config.trainer)
    if folder is None or not traits.SPLITS_MEGATRON_CHECKPOINTS:
        return
    for role in (folder / "actor", folder / "critic"):
        if any(role.glob("dist_ckpt/*")) and not any(
            (role / part).is_dir() for part in ("model", "optimizer", "extra")
        ):
            raise ConfigError(
                f"{role} has the Megatron layout of verl 0.8.0 and earlier, which {detect().version} "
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
