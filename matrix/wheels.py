"""The released wheels that releases.txt lists, downloaded once and unpacked."""

from __future__ import annotations

import re
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

MATRIX = Path(__file__).parent
CACHE = MATRIX.parent / ".cache" / "wheels"
(TORCH,) = re.findall(r"^torch==\S+", (MATRIX / "stacks" / "common.in").read_text("utf-8"), re.MULTILINE)


def listed_releases() -> dict[str, str]:
    """The stack of each release, oldest first; empty for a release that is never run."""
    lines = (line.partition("#")[0].split() for line in (MATRIX / "releases.txt").read_text("utf-8-sig").splitlines())
    return {words[0]: "".join(words[1:]) for words in lines if words}


def unpacked(release: str) -> Path:
    """The folder that holds this release's ``verl`` package."""
    folder = CACHE / release
    if not folder.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE) as scratch:
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
            subprocess.run([sys.executable, "-m", "pip", *download, f"verl=={release}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(Path(scratch, "tree"))
            # Renamed last, so that an interrupted download leaves nothing that looks whole.
            Path(scratch, "tree").rename(folder)
    return folder
