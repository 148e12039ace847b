"""Jobs that were written for an older verl, for the tests and the benchmark of `run --from`."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from verl_compat.installed.source import Source
from wheels import unpacked

_NEWER_KEYS = r"transfer_queue|critic\.fsdp\.|reward\.num_workers|.*(\.mode|fsdp_config\.strategy|remove_padding)="


def in_older_spelling(overrides: list[str], source: str) -> list[str]:
    """The result of `tiny_overrides` on 0.8.0 or later, for `source`. The rollout's mode stays the older default."""
    words = [word for word in overrides if not re.match(_NEWER_KEYS, word)]
    if Source(source).scores_in_trainer:
        return [word.removeprefix("reward.") for word in words]
    return [*words, "reward.num_workers=1"]


def for_kept(overrides: list[str], release: str) -> list[str]:
    """The same for `run --keep`. Only 0.9 has the CPU as a device, and an older verl would ask Ray for a `cpu`."""
    return [word for word in in_older_spelling(overrides, release) if not word.startswith("trainer.device=")]


def copy_trainer(source: str, package: Path) -> None:
    """Do what many projects did: put `main_ppo.py`, `ray_trainer.py` and the config folder under another name."""
    theirs = unpacked(source) / "verl" / "trainer"
    shutil.copytree(theirs / "config", package / "config", ignore=shutil.ignore_patterns("*.py"))
    for file in (theirs / "main_ppo.py", theirs / "ppo" / "ray_trainer.py"):
        imports = r"from verl\.trainer\.(?:ppo\.)?(ray_trainer|main_ppo) "
        (package / file.name).write_text(re.sub(imports, rf"from {package.name}.\1 ", file.read_text("utf-8")), "utf-8")
