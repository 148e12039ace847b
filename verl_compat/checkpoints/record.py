"""The file in which a checkpoint says with which maths, and on which release, it was trained."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import INSTALLED, KEY, SETTLED, Rule, maths_of, parse_like
from verl_compat.checkpoints import anywhere, base_models
from verl_compat.errors import ConfigError
from verl_compat.installed import choices
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from omegaconf import DictConfig

FILE = "verl_compat.json"
FORMAT = 3
#: True in the config of a job of `sft`.
SUPERVISED = f"{SETTLED}.supervised"
#: The release whose maths are closest to those of the engine workers of 0.7.
_FIRST_WITH_ONLY_ENGINES = "0.8.0"


def write(folder: Path, config: DictConfig) -> None:
    """`config` is settled. This comes before the checkpoint counts as whole."""
    from omegaconf import OmegaConf

    record = {
        "format": FORMAT,
        "maths": OmegaConf.select(config, KEY) or INSTALLED,
        "release": detect().release,
        "engine_workers": choices.uses_engine(config),
    }
    if OmegaConf.select(config, SUPERVISED):
        record["supervised"] = True
    if "actor_rollout_ref" in config and choices.uses_lora(config):
        record["base_model"] = base_models.as_named(config, config.actor_rollout_ref.model.path)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILE).write_text(json.dumps(record) + "\n", "utf-8")


def maths_in(folder: Path) -> str | None:
    """The value of `KEY` that goes on with the checkpoint's maths here. None if it has no record."""
    if (text := anywhere.read(file := folder / FILE)) is None:
        return None
    try:
        record = json.loads(text)
        if record["format"] > FORMAT:
            raise ValueError(f"it has format {record['format']}, which a newer verl_compat wrote")
        maths = parse_like(record["maths"])
        if maths != INSTALLED or record["release"] == detect().release:
            return maths
        saved_by = maths_of(record["release"])
        is_opt_in = record["engine_workers"] and Rule.WHOLE_BATCH_POLICY_LOSS not in saved_by.rules
    except (ValueError, KeyError, TypeError, ConfigError) as error:
        raise ConfigError(f"Cannot read the maths from {file}: {error}. Set {KEY} to those of that job.") from None
    return _FIRST_WITH_ONLY_ENGINES if is_opt_in else saved_by.name


def base_model_in(folder: Path) -> str | None:
    """The model that the checkpoint's LoRA adapter was trained on, if it has a record of that."""
    return _entries(folder).get("base_model")


def is_supervised(folder: Path) -> bool:
    return bool(_entries(folder).get("supervised"))


def _entries(folder: Path) -> dict[str, str]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(anywhere.read(folder / FILE)))
    return {}


def is_format_2(folder: Path) -> bool:
    """Whether `data.pt` has our entry. torch does not compress its files."""
    return b"verl_compat" in (anywhere.read(folder / "data.pt") or b"")
