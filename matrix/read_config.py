"""Reads each release's Hydra configs and config dataclasses into the catalog. Imports no verl."""

import ast
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from verl_compat.catalog.releases import runs, write_ranges

FULLY_ASYNC = "experimental/fully_async_policy/config"
VARIANTS = {
    "fsdp": ("trainer/config", "ppo_trainer"),
    "megatron": ("trainer/config", "ppo_megatron_trainer"),
    "fully_async": (FULLY_ASYNC, "fully_async_ppo_trainer"),
    "fully_async_megatron": (FULLY_ASYNC, "fully_async_ppo_megatron_trainer"),
}
DATACLASS_SOURCES = (
    "base_config.py",
    "trainer/config/*.py",
    "workers/config/*.py",
    "utils/profiler/config.py",
    "utils/qat/core.py",
    "utils/skip/config.py",
)


def read(trees: dict[str, Path]) -> dict[str, str]:
    """The catalog's config files, from each release's folder that holds the unpacked `verl/`."""
    defaults: dict[str, dict[tuple[str, str], list[str]]] = {}
    fields: dict[str, dict[str, list[str]]] = {}
    for release, tree in trees.items():
        targets = set()
        for variant, leaves in _variants(tree / "verl"):
            for key, value in leaves.items():
                defaults.setdefault(key, {}).setdefault((variant, json.dumps(value)), []).append(release)
                if key.endswith("._target_"):
                    targets.add(value.rpartition(".")[2])
        classes = _classes(tree / "verl")
        for name in targets & classes.keys():
            for field in _fields(name, classes):
                fields.setdefault(name, {}).setdefault(field, []).append(release)
    order = list(trees)
    return {
        "config_keys.json": _one_a_line({key: _rows(seen, order) for key, seen in defaults.items()}),
        "config_fields.json": _one_a_line(
            {
                f"{name}.{field}": write_ranges(releases, order)
                for name, members in fields.items()
                for field, releases in members.items()
            }
        ),
    }


def _variants(package: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    base = (package / "trainer/config").resolve()
    for variant, (folder, name) in VARIANTS.items():
        if (package / folder / f"{name}.yaml").exists():
            # Some experimental configs search a path relative to verl's checkout.
            search = [f"hydra.searchpath=['file://{base}']"] if folder == FULLY_ASYNC else []
            with initialize_config_dir(str((package / folder).resolve()), version_base=None):
                config = OmegaConf.to_container(compose(name, search))
            assert isinstance(config, dict)
            yield variant, dict(_leaves(config))


def _leaves(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _classes(package: Path) -> dict[str, ast.ClassDef]:
    return {
        node.name: node
        for pattern in reversed(DATACLASS_SOURCES)
        for path in sorted(package.glob(pattern))
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef)
    }


def _fields(name: str, classes: dict[str, ast.ClassDef]) -> set[str]:
    node = classes[name]
    own = {
        line.target.id for line in node.body if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name)
    }
    bases = [base.id for base in node.bases if isinstance(base, ast.Name) and base.id in classes]
    return own.union(*(_fields(base, classes) for base in bases)) - {"_mutable_fields"}


def _rows(seen: dict[tuple[str, str], list[str]], order: list[str]) -> list[list[object]]:
    """Rows of (variants, a range of releases, default), oldest first. Variants that agree share a row."""
    shared: dict[tuple[int, int, str], list[str]] = {}
    for (variant, value), releases in seen.items():
        for run in runs(releases, order):
            shared.setdefault((order.index(run[0]), order.index(run[-1]), value), []).append(variant)
    return [
        [" ".join(v for v in VARIANTS if v in variants), write_ranges(order[first : last + 1], order), json.loads(text)]
        for (first, last, text), variants in sorted(shared.items())
    ]


def _one_a_line(table: Mapping[str, object]) -> str:
    lines = (f"{json.dumps(key)}:{json.dumps(table[key], separators=(',', ':'))}" for key in sorted(table))
    return "{\n" + ",\n".join(lines) + "\n}\n"
