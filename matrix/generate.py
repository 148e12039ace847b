"""Regenerates the catalog from the wheels that releases.txt lists, and lists what still needs a decision."""

from __future__ import annotations

import json
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import yaml
from packaging.requirements import Requirement

import derive_moves
import read_config
import read_config_files
import read_usage
from verl_compat.catalog import neighbours, stored
from verl_compat.catalog.releases import DATA
from verl_compat.catalog.source import SourceTree
from verl_compat.doctor.needs import needs_of
from wheels import MATRIX, listed_releases, unpacked


def generate() -> dict[str, str]:
    """The text of each generated file, by its name in the catalog's data folder."""
    stacks = listed_releases()
    folders = {release: unpacked(release) for release in stacks}
    trees = {release: SourceTree(folder) for release, folder in folders.items()}
    return {
        "releases.txt": "".join(f"{release} {stack}".strip() + "\n" for release, stack in stacks.items()),
        "bounds.txt": "".join(" ".join([release, *_bounds(folder)]) + "\n" for release, folder in folders.items()),
        "extra_bounds.txt": "".join(" ".join([r, *_extra_bounds(folder)]) + "\n" for r, folder in folders.items()),
        "python.txt": "".join(f"{release} python{_python(folder)}\n" for release, folder in folders.items()),
        "needs.txt": neighbours.dump({release: needs_of(trees[release]) for release in stacks if stacks[release]}),
        "api.txt": stored.dump(trees),
        "moves.txt": derive_moves.dump(trees),
        "decisions.json": decisions_as_json(),
        **read_config.read(folders),
        **read_config_files.read(folders),
        **read_usage.read(folders),
    }


def decisions_as_json() -> str:
    return json.dumps(yaml.safe_load((DATA / "decisions.yaml").read_bytes()), indent=1) + "\n"


def _bounds(folder: Path) -> list[str]:
    """The version limits that a wheel declares outside its extras."""
    (wheel,) = distributions(path=[str(folder)])
    declared = map(Requirement, wheel.requires or ())
    return [f"{needed.name}{needed.specifier}" for needed in declared if needed.specifier and not needed.marker]


def _extra_bounds(folder: Path) -> list[str]:
    """The limits that its extras declare for the engines and related packages."""
    (wheel,) = distributions(path=[str(folder)])
    declared = (needed for needed in map(Requirement, wheel.requires or ()) if needed.marker and needed.specifier)
    wanted = neighbours.NEIGHBOURS.keys() - {Requirement(bound).name for bound in _bounds(folder)}
    return sorted({f"{needed.name}{needed.specifier}" for needed in declared if needed.name in wanted})


def _python(folder: Path) -> str:
    (wheel,) = distributions(path=[str(folder)])
    return wheel.metadata["Requires-Python"]


if __name__ == "__main__":
    for name, text in generate().items():
        (DATA / name).write_text(text, "utf-8")
    # A new process, since this one has the old data loaded.
    sys.exit(subprocess.run([sys.executable, MATRIX / "list_undecided.py"]).returncode)
