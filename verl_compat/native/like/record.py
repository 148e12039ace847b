"""The file in which a checkpoint says with which maths, and on which release, it was trained."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.maths import INSTALLED, KEY
from verl_compat.detection import detect

if TYPE_CHECKING:
    from omegaconf import DictConfig

FILE = "verl_compat.json"
FORMAT = 3


def write(folder: Path, config: DictConfig) -> None:
    """`config` is settled. This comes before the checkpoint counts as whole."""
    from omegaconf import OmegaConf

    record = {"format": FORMAT, "maths": OmegaConf.select(config, KEY) or INSTALLED, "release": detect().release}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILE).write_text(json.dumps(record) + "\n", "utf-8")
