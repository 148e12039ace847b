"""Reads each release's YAML files and Hydra entry points, in the format of `verl_compat.catalog.config_files`."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from verl_compat.catalog.config_files import PACKAGE
from verl_compat.catalog.releases import write_ranges
from verl_compat.config.composition import hydra_main
from verl_compat.config.tree import leaves
from verl_compat.config.yaml_file import package_of, read_yaml


def read(trees: dict[str, Path]) -> dict[str, str]:
    """The catalog's file of configs, from each release's folder that holds the unpacked `verl/`."""
    seen: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    started: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for release, tree in trees.items():
        package = tree / "verl"
        for file in sorted(package.rglob("config/**/*.yaml")):
            for key, value in _values(file).items():
                seen[file.relative_to(package).with_suffix("").as_posix(), key, json.dumps(value)].append(release)
        for file in sorted(package.rglob("*.py")):
            if found := hydra_main(file.read_text("utf-8")):
                module = ".".join(file.relative_to(tree).with_suffix("").parts)
                started[module, (file.parent / found[0]).relative_to(package).as_posix(), found[1]].append(release)
    files: dict[str, dict[str, dict[str, object]]] = defaultdict(dict)
    for (name, key, value), releases in seen.items():
        files[name].setdefault(write_ranges(releases, list(trees)), {})[key] = json.loads(value)
    modules: dict[str, dict[str, object]] = defaultdict(dict)
    for (module, *place), releases in started.items():
        modules[module][write_ranges(releases, list(trees))] = place
    return {"config_files.json": f'{{"entry points":{_one_a_line(modules)},\n"files":{_one_a_line(files)}}}\n'}


def _values(file: Path) -> dict[str, object]:
    if generated := re.fullmatch(r"_generated_ppo_(?:(\w+)_)?trainer", file.stem):
        # It is a composed config written out, so its recipe says the same in far less room.
        engine = generated[1]
        if engine in (None, "megatron"):
            return {"defaults": [file.stem.removeprefix("_generated_")]}
        if (file.parent / "model_engine" / f"{engine}.yaml").exists():
            return {"defaults": ["ppo_trainer", {"override model_engine": engine}]}
    return {PACKAGE: package_of(file.read_text("utf-8")), **dict(leaves(read_yaml(file)))}


def _one_a_line(table: Mapping[str, Mapping[str, object]]) -> str:
    def row(ranges: str, value: object) -> str:
        return f' "{ranges}":{json.dumps(value, separators=(",", ":"))}'

    groups = (
        f'"{name}":{{\n' + ",\n".join(map(row, rows, rows.values())) + "}" for name, rows in sorted(table.items())
    )
    return "{\n" + ",\n".join(groups) + "}"
