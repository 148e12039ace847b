"""Looks at the checkpoint that a job would resume from, before its workers have spent minutes starting."""

from __future__ import annotations

import json
import re
import shlex
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import SOURCE_KEY
from verl_compat.checkpoints import anywhere, base_models, output_folder, overwriting, record, saved_models
from verl_compat.checkpoints.overwriting import LATEST_FILE as LATEST_FILE
from verl_compat.cluster import watch
from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from omegaconf import DictConfig

#: verl's fully async trainer names a checkpoint after the number of syncs, so ours notes the step in this file.
STEP_FILE = "training_step.txt"
#: The user makes this file in a checkpoint, to resume it from the beginning of the data.
RESTART_FILE = "restart_data"
OUR_FILES = (record.FILE, STEP_FILE, RESTART_FILE)

_FSDP_FILES = {"model": "model", "optimizer": "optim", "extra": "extra_state"}
_SHARD = re.compile(r"(?:model|optim|extra_state)_world_size_(\d+)_rank_\d+\.pt")
_KEYS = {"actor": "actor_rollout_ref.actor", "critic": "critic"}
_EXPORT = "make a model of it with `verl-compat export`, and start a new job from that"
#: The one release that saves no order, and whose default seed is that of the later ones.
_SEEDS_AS_LATER = "0.6.1"
_SWITCH = f"Use the strategy that saved it, or {_EXPORT}."


class _Missing(ConfigError):
    """No disk has a part of the checkpoint."""


def check(config: DictConfig) -> None:
    """Refuse a checkpoint that this job cannot resume from, and a start that would overwrite whole ones.

    It also points `config` at models that the installed transformers can read. Call it again in the trainer's process,
    since nodes may have joined by then.
    """
    output_folder.refuse_remote_folders(config)
    watch.save_seconds(config)
    with found(config) as folder:
        base_models.make_readable(config)
        if folder:
            _check_folder(config, folder)
        elif (named := checkpoint(config)) is None:
            _refuse_start_beside_checkpoints(config)
        elif config.trainer.resume_mode != "auto":
            if not _awaits_nodes(config):
                raise ConfigError(f"trainer.resume_from_path is {named}, and there is no such folder.")
        else:
            root = named.parent
            raise ConfigError(f"{root / LATEST_FILE} names {named.name}, which is gone. {_how_to_go_on(root)}")


@contextmanager
def found(config: DictConfig) -> Iterator[Path | None]:
    """The checkpoint that the job would resume from, if some disk has it. In the block, `anywhere` reaches them all."""
    with anywhere.joined(config):
        output_folder.recover(config)
        folder = checkpoint(config)
        yield folder if folder and anywhere.exists(folder) else None


def _refuse_start_beside_checkpoints(config: DictConfig) -> None:
    if config.trainer.resume_mode != "disable" and _last_whole(root := Path(config.trainer.default_local_dir)):
        raise ConfigError(
            f"{root} has checkpoints, but verl would start from step 0 and overwrite them: it resumes only with "
            f"trainer.resume_mode=auto and a {LATEST_FILE}. {_how_to_go_on(root)}"
        )


def bring_here(config: DictConfig) -> None:
    """Fetch the trainer's own files of the checkpoint. Ray may have put the last trainer on another node."""
    if (folder := checkpoint(config)) and anywhere.exists(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in (overwriting.DATA_FILE, *OUR_FILES):
            anywhere.bring_here(folder / name)
        if config.trainer.resume_mode == "auto":
            anywhere.bring_here(folder.with_name(LATEST_FILE))


def _check_folder(config: DictConfig, folder: Path) -> None:
    if overwriting.is_cut_off(folder):
        raise ConfigError(
            f"A save into {folder} has not ended. If a job is still saving there, wait for it or end it. If it was cut "
            "off, start again as a user who may write there, or call Workers.load on it. That makes the folder whole."
        )
    _refuse_other_kind(config, folder)
    try:
        check_roles(config, folder)
    except _Missing:
        if not _awaits_nodes(config):
            raise
    if file := data_file(config):
        _check_data(config, file)


def _refuse_other_kind(config: DictConfig, folder: Path) -> None:
    from omegaconf import OmegaConf

    by_sft = record.is_supervised(folder)
    is_known = anywhere.exists(folder / record.FILE) or not _awaits_nodes(config)
    if is_known and by_sft != bool(OmegaConf.select(config, record.SUPERVISED)):
        raise ConfigError(
            f"{folder} was saved by {'sft' if by_sft else 'an RL job'}, and this job would go on with its steps and "
            "its optimizer. To start from its weights, export it (verl_compat.export), give that folder as "
            "actor_rollout_ref.model.path, and choose another trainer.default_local_dir."
        )


def _awaits_nodes(config: DictConfig) -> bool:
    """An autoscaler may yet add the nodes that have the files."""
    ranks = config.trainer.nnodes * config.trainer.n_gpus_per_node
    return anywhere.is_connected() and sum(anywhere.gpus().values()) < ranks


def check_roles(config: DictConfig, folder: Path, roles: tuple[str, ...] = ()) -> None:
    """Refuse what the workers could not load from `folder`. `roles` are by default those that `config` needs."""
    for role in roles or ("actor", *(["critic"] if choices.needs_critic(config) else [])):
        section = config.critic if role == "critic" else config.actor_rollout_ref.actor
        wanted = (section.get("checkpoint") or {}).get("load_contents")
        contents = list(_FSDP_FILES if wanted is None else wanted)
        if not contents:
            continue
        if not anywhere.exists(folder / role):
            raise _Missing(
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
    if (text := anywhere.read(file := root / LATEST_FILE)) is None:
        return None
    if (text := text.strip()).isdigit():
        return root / f"global_step_{int(text)}"
    if b"\0" in text.rstrip(b"\0") or text.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        fault = "is saved as UTF-16 or with a byte order mark (BOM), and verl reads only plain ASCII digits"
    else:
        fault = f"holds {text.decode(errors='replace')!r:.40}, which is not the number of a step"
    raise ConfigError(f"{file} {fault}. {_how_to_go_on(root)}")


def data_file(config: DictConfig) -> Path | None:
    """The file with the place in the data from which the job goes on."""
    folder = checkpoint(config)
    return folder / overwriting.DATA_FILE if folder and not anywhere.exists(folder / RESTART_FILE) else None


def how_to_restart_data(file: Path) -> str:
    return f"To start the data from its beginning, run `touch {shlex.quote(str(file.with_name(RESTART_FILE)))}`."


def noted_step(config: DictConfig) -> int | None:
    folder = checkpoint(config)
    return int(step) if folder and (step := anywhere.read(folder / STEP_FILE)) else None


def _last_whole(root: Path) -> int | None:
    names = (actor.parent.name.removeprefix("global_step_") for actor in anywhere.find(root, "global_step_*/actor"))
    for step in sorted((int(name) for name in names if name.isdecimal()), reverse=True):
        folder = root / f"global_step_{step}"
        is_whole = any(anywhere.each(overwriting.is_written, folder)) or anywhere.exists(folder / RESTART_FILE)
        if is_whole and anywhere.find(folder, "actor/*"):
            return step
    return None


def _how_to_go_on(root: Path) -> str:
    if (step := _last_whole(root)) is None:
        return "The folder has no whole checkpoint. Bring one back, or delete that file to start from step 0."
    return (
        f"The last whole checkpoint is {root / f'global_step_{step}'}. To resume from it, write {step} into "
        f"{LATEST_FILE}. To start anew, choose another trainer.default_local_dir, or set trainer.resume_mode=disable."
    )


def _check_data(config: DictConfig, file: Path) -> None:
    from omegaconf import OmegaConf

    if (names := anywhere.read(file, _pickle_in)) is None:
        if _awaits_nodes(config):
            return
        raise ConfigError(
            f"There is no {file}, so the job cannot know which rows it has trained on. Resume from a whole checkpoint. "
            + how_to_restart_data(file)
        )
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
            f"trainer.n_gpus_per_node). FSDP cannot share it out anew. Use the same number of GPUs, or {_EXPORT}."
        )
    # The engine workers of 0.7 read the second key, and all others the first.
    engine = section.get("fsdp_config") or section.get("fsdp") or {}
    possible = {section.strategy, engine.get("strategy") if choices.uses_engine(config) else None}
    if (saved := _fsdp_strategy(role)) and saved not in possible:
        raise ConfigError(f"{role} was saved by {saved}, and {section.strategy} cannot load it. Set {key}.strategy.")
    for part in (part for part in _FSDP_FILES if part in contents):
        files = [role / f"{_FSDP_FILES[part]}_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
        disks = anywhere.find(role, f"{_FSDP_FILES[part]}_world_size_{ranks}_rank_*.pt")
        if missing := [file for file in files if file not in disks]:
            _refuse_missing(role, part, missing[0].name)
        anywhere.read_all(disks, _pickle_in)
        if part == "model" and role.name == "actor":
            _check_weight_names(config, role, anywhere.read(files[0], _pickle_in))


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
    is_otherwise = partial(saved_models.stores_experts_otherwise, saved_one_by_one=b".experts.0." in names)
    if b".experts." in names and anywhere.read(role / "huggingface", is_otherwise):
        raise ConfigError(
            f"{role} was saved with another major version of transformers, which lays this model's experts out "
            f"differently. Resume on the release that saved it. Or {_EXPORT}."
        )


def _check_megatron(role: Path, contents: list[str]) -> None:
    if _world_sizes(role):
        raise ConfigError(f"{role} was saved by FSDP, and {_KEYS[role.name]}.strategy is megatron. {_SWITCH}")
    _refuse_other_megatron_layout(role)
    for part in ("optimizer", "extra"):
        place = f"{part}/dist_ckpt" if traits.SPLITS_MEGATRON_CHECKPOINTS else "dist_ckpt"
        if part in contents and not anywhere.find(role, f"{place}/*"):
            _refuse_missing(role, part, place)
        if part in contents and part == "optimizer" and (why := anywhere.read(role / place / "common.pt", _unreadable)):
            raise ConfigError(
                f"{role} has Megatron's optimizer in the format {why}. Resume on the release that saved it, or go on "
                f"with a new optimizer: take optimizer out of {_KEYS[role.name]}.checkpoint.load_contents."
            )


def _unreadable(common: Path) -> str | None:
    """The optimizer's format and why it cannot be read, if so. This runs where the file, and so Megatron, is."""
    names = _pickle_in(common) if zipfile.is_zipfile(common) else b""
    if (newer := re.search(rb"(dp|fully)_reshardable", names)) and not traits.NAMES_MEGATRON_FORMAT:
        return f"{newer[0].decode()} of verl 0.7.1 and later, which {detect().version} cannot load"
    # Its source, since importing Megatron takes long and may need a GPU.
    folders = getattr(find_spec("megatron"), "submodule_search_locations", None) or ()
    sources = [
        file.read_bytes() for folder in folders for file in Path(folder).glob("core/dist_checkpointing/mapping.py")
    ]
    if b"fully_sharded_model_space" in names and any(b"flattened_range is not supported" in text for text in sources):
        return "fully_sharded_model_space of verl 0.7.0 and earlier, which the installed megatron-core cannot load"
    return None


def _refuse_other_megatron_layout(role: Path) -> None:
    if traits.SPLITS_MEGATRON_CHECKPOINTS and _has_old_megatron_layout(role):
        raise ConfigError(
            f"{role} has the Megatron layout of verl 0.8.0 and earlier, which {detect().version} "
            "cannot load. Convert it with scripts/migrate_megatron_checkpoint_layout.py from verl's "
            f"repository, or {_EXPORT}."
        )
    if not traits.SPLITS_MEGATRON_CHECKPOINTS and _has_split_megatron_layout(role):
        raise ConfigError(
            f"{role} has the Megatron layout of verl 0.9.0 and later, which {detect().version} cannot load. "
            f"Resume on such a release, or {_EXPORT}."
        )


def _refuse_missing(role: Path, part: str, name: str) -> None:
    raise _Missing(
        f"{role} lacks {name}. Resume from a whole checkpoint, or go on without that part: "
        f"take {part} out of {_KEYS[role.name]}.checkpoint.load_contents."
    )


def _has_old_megatron_layout(role: Path) -> bool:
    return bool(anywhere.find(role, "dist_ckpt/*")) and not _has_split_megatron_layout(role)


def _has_split_megatron_layout(role: Path) -> bool:
    return any(anywhere.exists(role / part) for part in ("model", "optimizer", "extra"))


def _world_sizes(role: Path) -> set[int]:
    return {int(shard[1]) for file in anywhere.find(role, "*.pt") if (shard := _SHARD.fullmatch(file.name))}


def _fsdp_strategy(role: Path) -> str | None:
    try:
        return {1: "fsdp", 2: "fsdp2"}[json.loads(anywhere.read(role / "fsdp_config.json") or "")["FSDP_version"]]
    except (OSError, ValueError, KeyError):
        return None


def _pickle_in(file: Path) -> bytes:
    """The part of a torch file that holds the names. Reading it loads no tensor and runs no code."""
    try:
        with zipfile.ZipFile(file) as archive:
            return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    except zipfile.BadZipFile:
        raise ConfigError(f"{file} is cut short or damaged. Resume from an earlier checkpoint.") from None
