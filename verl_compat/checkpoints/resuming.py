"""Looks at the checkpoint that a job would resume from, before its workers have spent minutes starting."""

from __future__ import annotations

import json
import re
import shlex
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import SOURCE_KEY
from verl_compat.checkpoints import overwriting, saved_models
from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from omegaconf import DictConfig

LATEST_FILE = "latest_checkpointed_iteration.txt"
#: verl's fully async trainer names a checkpoint after the number of syncs, so ours notes the step in this file.
STEP_FILE = "training_step.txt"
#: The user makes this file in a checkpoint, to resume it from the beginning of the data.
RESTART_FILE = "restart_data"

_FSDP_FILES = {"model": "model", "optimizer": "optim", "extra": "extra_state"}
_SHARD = re.compile(r"(?:model|optim|extra_state)_world_size_(\d+)_rank_\d+\.pt")
_KEYS = {"actor": "actor_rollout_ref.actor", "critic": "critic"}
_MERGE = "merge it with `python -m verl.model_merger merge`, and start a new job from the merged model"
#: The one release that saves no order, and whose default seed is that of the later ones.
_SEEDS_AS_LATER = "0.6.1"
_SWITCH = f"Use the strategy that saved it, or {_MERGE}."


def check(config: DictConfig) -> None:
    """Refuse a checkpoint that this job cannot resume from, and a start that would overwrite whole ones."""
    saved_models.refuse_misread(config)
    root = Path(config.trainer.default_local_dir)
    if (folder := checkpoint(config)) is None:
        if config.trainer.resume_mode != "disable" and _last_whole(root):
            raise ConfigError(
                f"{root} has checkpoints, but verl would start from step 0 and overwrite them: it resumes only with "
                f"trainer.resume_mode=auto and a {LATEST_FILE}. {_how_to_go_on(root)}"
            )
        return
    if not folder.is_dir():
        if config.trainer.resume_mode != "auto":
            raise ConfigError(f"trainer.resume_from_path is {folder}, and there is no such folder.")
        raise ConfigError(f"{root / LATEST_FILE} names {folder.name}, which is gone. {_how_to_go_on(root)}")
    if overwriting.is_cut_off(folder):
        raise ConfigError(
            f"A save into {folder} has not ended. If a job is still saving there, wait for it or end it. If it was cut "
            "off, start again as a user who may write there, or call Workers.load on it. That makes the folder whole."
        )
    check_roles(config, folder)
    if file := data_file(config):
        _check_data(config, file)


def check_roles(config: DictConfig, folder: Path, roles: tuple[str, ...] = ()) -> None:
    """Refuse what the workers could not load from `folder`. `roles` are by default those that `config` needs."""
    for role in roles or ("actor", *(["critic"] if choices.needs_critic(config) else [])):
        section = config.critic if role == "critic" else config.actor_rollout_ref.actor
        wanted = (section.get("checkpoint") or {}).get("load_contents")
        contents = list(_FSDP_FILES if wanted is None else wanted)
        if not contents:
            continue
        if not (folder / role).is_dir():
            raise ConfigError(
                f"{folder} has no {role}. It was saved without one, or trainer.max_{role}_ckpt_to_keep has "
                "removed it. Resume from another checkpoint, or set trainer.resume_mode=disable."
            )
        if section.strategy in choices.FSDP:
            _check_fsdp(config, section, folder / role, contents)
        elif section.strategy == "megatron":
            _check_megatron(folder / role, contents)


def checkpoint(config: DictConfig) -> Path | None:
    """The folder that verl would resume from."""
    trainer = config.trainer
    if trainer.resume_mode == "resume_path":
        if not re.search(r"global_step_\d+$", str(trainer.resume_from_path)):
            raise ConfigError(
                f"trainer.resume_from_path is {trainer.resume_from_path}. verl reads the step from it, so it must "
                "end in global_step_<number>, with no slash after that."
            )
        return Path(trainer.resume_from_path)
    return latest(Path(trainer.default_local_dir)) if trainer.resume_mode == "auto" else None


def latest(root: Path) -> Path | None:
    """The checkpoint that verl's tracker file names."""
    if not (file := root / LATEST_FILE).is_file():
        return None
    if (text := file.read_bytes().strip()).isdigit():
        return root / f"global_step_{int(text)}"
    if b"\0" in text.rstrip(b"\0") or text.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        fault = "is saved as UTF-16 or with a byte order mark (BOM), and verl reads only plain ASCII digits"
    else:
        fault = f"holds {text.decode(errors='replace')!r:.40}, which is not the number of a step"
    raise ConfigError(f"{file} {fault}. {_how_to_go_on(root)}")


def data_file(config: DictConfig) -> Path | None:
    """The file with the place in the data from which the job goes on."""
    folder = checkpoint(config)
    return folder / overwriting.DATA_FILE if folder and not (folder / RESTART_FILE).exists() else None


def how_to_restart_data(file: Path) -> str:
    return f"To start the data from its beginning, run `touch {shlex.quote(str(file.with_name(RESTART_FILE)))}`."


def noted_step(config: DictConfig) -> int | None:
    folder = checkpoint(config)
    return int((folder / STEP_FILE).read_text()) if folder and (folder / STEP_FILE).is_file() else None


def _last_whole(root: Path) -> int | None:
    steps = [
        int(step)
        for folder in root.glob("global_step_*")
        if (step := folder.name.removeprefix("global_step_")).isdecimal()
        and any(folder.glob("actor/*"))
        and (overwriting.is_written(folder) or (folder / RESTART_FILE).exists())
    ]
    return max(steps, default=None)


def _how_to_go_on(root: Path) -> str:
    if (step := _last_whole(root)) is None:
        return "The folder has no whole checkpoint. Bring one back, or delete that file to start from step 0."
    return (
        f"The last whole checkpoint is {root / f'global_step_{step}'}. To resume from it, write {step} into "
        f"{LATEST_FILE}. To start anew, choose another trainer.default_local_dir, or set trainer.resume_mode=disable."
    )


def _check_data(config: DictConfig, file: Path) -> None:
    from omegaconf import OmegaConf

    if not file.is_file():
        raise ConfigError(
            f"There is no {file}, so the job cannot know which rows it has trained on. Resume from a whole checkpoint. "
            + how_to_restart_data(file)
        )
    names = _pickle_in(file)
    lacks_order = config.data.shuffle and b"yielded" in names and not re.search(rb"generator|verl_compat", names)
    has_its_default = "seed" in config.data and OmegaConf.select(config, SOURCE_KEY) == _SEEDS_AS_LATER
    if lacks_order and config.data.get("seed") is None and not has_its_default:
        raise ConfigError(
            f"{file} does not say how its data was shuffled, and data.seed is not set. With another seed, rows would "
            "be repeated and left out. Set ++data.seed=1 if verl 0.6.0 or earlier saved it, and "
            "++data.seed=67280421310721 if 0.6.1 did. Those are the seeds that they use when none is set."
        )


def _check_fsdp(config: DictConfig, section: DictConfig, role: Path, contents: list[str]) -> None:
    key, trainer = _KEYS[role.name], config.trainer
    ranks, sizes = trainer.nnodes * trainer.n_gpus_per_node, _world_sizes(role)
    if not sizes and (_has_old_megatron_layout(role) or _has_split_megatron_layout(role)):
        message = f"{role} was saved by Megatron, and {key}.strategy is {section.strategy}. {_SWITCH}"
        try:
            _refuse_other_megatron_layout(role)
        except ConfigError as layout:
            # Changing the strategy would not be enough.
            message += f" {layout}"
        raise ConfigError(message)
    if sizes and ranks not in sizes:
        raise ConfigError(
            f"{role} was saved with world size {min(sizes)}, and this job has world size {ranks} (trainer.nnodes x "
            f"trainer.n_gpus_per_node). FSDP cannot share it out anew. Use the same number of GPUs, or {_MERGE}."
        )
    # The engine workers of 0.7 read the second key, and all others the first.
    engine = section.get("fsdp_config") or section.get("fsdp") or {}
    possible = {section.strategy, engine.get("strategy") if choices.uses_engine(config) else None}
    if (saved := _fsdp_strategy(role)) and saved not in possible:
        raise ConfigError(f"{role} was saved by {saved}, and {section.strategy} cannot load it. Set {key}.strategy.")
    for part in (part for part in _FSDP_FILES if part in contents):
        files = [role / f"{_FSDP_FILES[part]}_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
        here = [file for file in files if file.is_file()]
        # Without a shared disk, each node has only the files of its own ranks.
        if len(here) not in (ranks, trainer.n_gpus_per_node):
            _refuse_missing(role, part, next(file for file in files if file not in here).name)
        for file in here:
            names = _pickle_in(file)
        if part == "model" and role.name == "actor":
            _check_weight_names(config, role, names)


def _check_weight_names(config: DictConfig, role: Path, names: bytes) -> None:
    if (has_adapter := b".lora_" in names) != choices.uses_lora(config):
        raise ConfigError(
            f"{role} was saved {'with' if has_adapter else 'without'} a LoRA adapter, and this job has "
            f"{'none' if has_adapter else 'one'}. Set actor_rollout_ref.model.lora_rank as it was."
        )
    if has_adapter and b".base_layer." not in names and not traits.RESUMES_FROM_ADAPTERS:
        raise ConfigError(
            f"{role} holds only a LoRA adapter, which verl {detect().version} cannot resume from. "
            "Save it again without actor_rollout_ref.actor.checkpoint.save_lora_only."
        )
    if b".experts." in names and saved_models.stores_experts_otherwise(role / "huggingface", b".experts.0." in names):
        raise ConfigError(
            f"{role} was saved with another major version of transformers, which lays this model's experts out "
            f"differently. Resume on the release that saved it. Or, on that release, {_MERGE}."
        )


def _check_megatron(role: Path, contents: list[str]) -> None:
    if _world_sizes(role):
        raise ConfigError(f"{role} was saved by FSDP, and {_KEYS[role.name]}.strategy is megatron. {_SWITCH}")
    _refuse_other_megatron_layout(role)
    for part in ("optimizer", "extra"):
        place = f"{part}/dist_ckpt" if traits.SPLITS_MEGATRON_CHECKPOINTS else "dist_ckpt"
        if part in contents and not any(role.glob(f"{place}/*")):
            _refuse_missing(role, part, place)


def _refuse_other_megatron_layout(role: Path) -> None:
    if traits.SPLITS_MEGATRON_CHECKPOINTS and _has_old_megatron_layout(role):
        raise ConfigError(
            f"{role} has the Megatron layout of verl 0.8.0 and earlier, which {detect().version} "
            "cannot load. Convert it with scripts/migrate_megatron_checkpoint_layout.py from verl's "
            "repository, or set trainer.resume_mode=disable."
        )
    if not traits.SPLITS_MEGATRON_CHECKPOINTS and _has_split_megatron_layout(role):
        raise ConfigError(
            f"{role} has the Megatron layout of verl 0.9.0 and later, which {detect().version} cannot load. "
            f"Resume on such a release, or start a new job from the weights in {role / 'model/huggingface'}."
        )


def _refuse_missing(role: Path, part: str, name: str) -> None:
    raise ConfigError(
        f"{role} lacks {name}. Resume from a whole checkpoint, or go on without that part: "
        f"take {part} out of {_KEYS[role.name]}.checkpoint.load_contents."
    )


def _has_old_megatron_layout(role: Path) -> bool:
    return any(role.glob("dist_ckpt/*")) and not _has_split_megatron_layout(role)


def _has_split_megatron_layout(role: Path) -> bool:
    return any((role / part).is_dir() for part in ("model", "optimizer", "extra"))


def _world_sizes(role: Path) -> set[int]:
    return {int(shard[1]) for file in role.iterdir() if (shard := _SHARD.fullmatch(file.name))}


def _fsdp_strategy(role: Path) -> str | None:
    try:
        return {1: "fsdp", 2: "fsdp2"}[json.loads((role / "fsdp_config.json").read_text())["FSDP_version"]]
    except (OSError, ValueError, KeyError):
        return None


def _pickle_in(file: Path) -> bytes:
    """The part of a torch file that holds the names. Reading it loads no tensor and runs no code."""
    try:
        with zipfile.ZipFile(file) as archive:
            return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    except zipfile.BadZipFile:
        raise ConfigError(f"{file} is cut short or damaged. Resume from an earlier checkpoint.") from None
