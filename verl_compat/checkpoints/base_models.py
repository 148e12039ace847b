"""Lets transformers 4 read the models that a job starts from, if version 5 has saved them.

Each node gets a folder with completed configs and links to the weights, and the job's paths name that folder.
`override_config` or a patch would not do, since the inference servers read the files in processes of their own.
"""

from __future__ import annotations

import atexit
import json
import os
import re
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.catalog.maths import SETTLED
from verl_compat.checkpoints import anywhere, saved_models
from verl_compat.cluster import shipping
from verl_compat.config.tree import leaves
from verl_compat.errors import ConfigError
from verl_compat.installed import choices
from verl_compat.installed.packages import at_least, older_than

if TYPE_CHECKING:
    from omegaconf import DictConfig

Configs = dict[str, saved_models.Settings]

#: Pairs of a model, as the user has named it, and the folder that stands for it.
_LINKED = f"{SETTLED}.linked_models"
_MODEL_KEY = re.compile(r".*\.(model\.path|model_path|hf_config_path|tokenizer_path)")
_NEVER_READ = ["original/*", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack"]
_WEIGHTS = ["*.safetensors", "*.bin", "*.pt"]
#: The largest tokenizers have about 35 MB.
_SMALL_BYTES = 64 << 20


def make_readable(config: DictConfig, *, here: bool = False) -> None:
    """Changes `config` in place. Call it again once more nodes may have joined.

    With `here`, this process gets the configs and the tokenizer of any model that only the nodes have.
    """
    linked = _linked(config)
    models = set(_models(config).values()) - set(linked.values())
    lacking = {model for model in models if here and not _configs(model) and not _is_on_hub(model)}
    if at_least("transformers", 5) and not lacking and not linked:
        return
    with anywhere.joined(config):
        for model in models:
            found = _look_up(model)
            if _changes(model, found) or (found and model in lacking):
                linked[model] = f"{_new_folder()}/{Path(model).name}"
        for model, folder in linked.items():
            for disk in list(_look_up(model))[:1]:
                anywhere.each(_write, Path(folder), anywhere.on([disk], _small_files, model)[0])
            loaders = list(anywhere.gpus()) if anywhere.is_connected() else [anywhere.HERE]
            anywhere.on(loaders, _link_weights, model, Path(folder))
    _point(config, linked)


def follow(config: DictConfig, readable: DictConfig) -> None:
    """Give `config` the folders that `make_readable` has made for another copy of it."""
    _point(config, _linked(readable))


def refuse_misread(config: DictConfig) -> None:
    """For a trainer that has read its config already."""
    for model in set(_models(config).values()) if older_than("transformers", 5) else ():
        if changes := _changes(model, _look_up(model)):
            raise ConfigError(
                f"transformers 5 has saved {model}, and version 4 would misread it. Start this trainer through verl's "
                f"run_ppo or verl_compat.run, which see to that. Or change a copy of the model: {changes}."
            )


def as_named(config: DictConfig, path: str) -> str:
    """The model that `path` stands for, in a form that outlasts the job."""
    model = next((model for model, folder in _linked(config).items() if folder == path), path)
    return str(folder.absolute()) if (folder := Path(model).expanduser()).is_dir() else model


def folder_of(model: str, not_needed: list[str] = _NEVER_READ) -> Path:
    """Downloads a model that is named as on the Hugging Face Hub."""
    if (folder := Path(model).expanduser().absolute()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, ignore_patterns=not_needed, local_files_only=not _is_on_hub(model)))


def _models(config: DictConfig) -> dict[str, str]:
    """By key, for the roles that the job has."""
    from omegaconf import OmegaConf

    reward, _ = choices.reward_model_section(config)
    sections = {
        "actor_rollout_ref.model.": True,
        "actor_rollout_ref.rollout.": True,
        "actor_rollout_ref.ref.": choices.needs_reference_policy(config),
        "critic.": choices.needs_critic(config),
        f"{reward}.": choices.needs_reward_model(config),
        "distillation.": OmegaConf.select(config, "distillation.enabled"),
    }
    used = tuple(section for section, is_used in sections.items() if is_used)
    tree: Any = OmegaConf.to_container(config)
    paths = {key: path for key, path in leaves(tree) if key.startswith(used) and _MODEL_KEY.fullmatch(key)}
    return {key: path for key, path in paths.items() if path and isinstance(path, str)}


def _linked(config: DictConfig) -> dict[str, str]:
    from omegaconf import OmegaConf

    return dict(OmegaConf.select(config, _LINKED) or [])


def _point(config: DictConfig, linked: dict[str, str]) -> None:
    if linked:
        choices.put(config, _LINKED, [list(pair) for pair in linked.items()])
        for key, model in _models(config).items():
            choices.put(config, key, linked.get(model, model))


def _look_up(model: str) -> dict[anywhere.Disk, Configs]:
    """On the disks that have the model."""
    disks = anywhere.disks()
    found = {disk: files for disk, files in zip(disks, anywhere.on(disks, _configs, model), strict=True) if files}
    # The job would download these files anyway, and only the nodes are sure to have the means.
    for disk in [] if found else list(anywhere.gpus())[:1]:
        if files := anywhere.on([disk], _configs, model, True)[0]:
            found[disk] = files
    return found


def _changes(model: str, found: dict[anywhere.Disk, Configs]) -> str:
    if at_least("transformers", 5):
        return ""
    changes = (text for files in found.values() for text in saved_models.changes_for_version_4(model, files))
    return "; ".join(dict.fromkeys(changes))


def _configs(model: str, may_download: bool = False) -> Configs:
    """From a folder, or from the Hugging Face Hub or its cache."""
    found = {}
    for name in saved_models.CONFIGS:
        file = Path(model, name).expanduser()
        with suppress(OSError, ValueError):
            if not file.parent.is_dir():
                from huggingface_hub import hf_hub_download

                file = Path(hf_hub_download(model, name, local_files_only=not (may_download and _is_on_hub(model))))
            found[name] = json.loads(file.read_bytes())
    return found


def _is_on_hub(model: str) -> bool:
    """Whether this process could download a model of that name."""
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    return not is_offline and not model.startswith(("/", "~", ".")) and model.count("/") < 2


def _new_folder() -> str:
    if anywhere.is_connected():
        return shipping.new_folder()
    # The job is going to start a Ray of its own, on this machine.
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="verl_compat"), ignore_errors=True)
    return folder


def _is_small(file: Path) -> bool:
    return file.is_file() and not any(map(file.match, _NEVER_READ + _WEIGHTS)) and file.stat().st_size < _SMALL_BYTES


def _small_files(model: str) -> dict[str, bytes]:
    folder = folder_of(model, _NEVER_READ + _WEIGHTS)
    files = {file.name: file.read_bytes() for file in folder.iterdir() if _is_small(file)}
    for name in files.keys() & saved_models.CONFIGS:
        files[name] = json.dumps(saved_models.completed(name, json.loads(files[name])), indent=2).encode()
    return files


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Several nodes may do this in one folder at once."""
    # Ray opens its session folder to every user.
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (draft := folder / f".{uuid.uuid4().hex}").write_bytes(content)
        draft.replace(folder / name)


def _link_weights(model: str, folder: Path) -> None:
    # A node that does not have the model may not be the job's.
    with suppress(FileNotFoundError, ValueError):
        for file in folder_of(model).iterdir():
            with suppress(FileExistsError):
                (folder / file.name).symlink_to(file)
