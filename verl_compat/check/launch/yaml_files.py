"""Checks a YAML file: verl configs, ``_target_`` paths, and the launch commands of job and CI files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from verl_compat.catalog import config_keys, history
from verl_compat.check import absence
from verl_compat.check.findings import Source, UnreadableError
from verl_compat.check.launch import keys, shell_scripts, yaml_edits
from verl_compat.check.launch.keys import UNKNOWN, Launch, Setting
from verl_compat.check.launch.yaml_tree import Entry, entries
from verl_compat.check.project import Job
from verl_compat.config.translation import CONFIG_NAMES

_OWN_SECTIONS = ("actor_rollout_ref", "custom_reward_function")


def check(source: Source, job: Job) -> None:
    try:
        found = entries(source.text)
    except UnreadableError:
        if re.search(r"\{\{|\{%", source.text):
            return  # a Helm or Jinja template, which is YAML only once it is rendered
        raise
    for entry in found:
        text = entry.scalar.value if entry.scalar else ""
        if entry.name == "_target_" and re.fullmatch(r"verl(\.\w+)+", text):
            # Some of verl's own defaults name a class that is missing, in a section that it never instantiates.
            shipped = {release for release in job.releases if text in _shipped_targets(release)}
            absence.report(
                source, replace(job, releases=job.releases - shipped), entry.value_start, history.to_path(text)
            )
        elif entry.scalar and re.search(r"-m\s+verl\.", text):
            is_quoted = entry.scalar.style in ("'", '"')
            shell_scripts.check_text(source, job, entry.value_start + is_quoted, entry.end - is_quoted)
        elif entry.is_mapping and _is_config(entry) and (entry.parent or not _is_group(source)):
            _check_config(source, job, entry)


@cache
def _shipped_targets(release: str) -> set[str]:
    variants = (config_keys.defaults(release, variant) for variant in config_keys.VARIANTS)
    return {value for defaults in variants for key, value in defaults.items() if key.endswith("._target_")}


def _is_group(source: Source) -> bool:
    """Whether Hydra puts the file's keys under a section, so that they are not what they seem."""
    if package := re.search(r"^\W*#\s*@package\s+(\S+)", source.text[:4096], re.MULTILINE):
        return package[1] != "_global_"
    return source.path.parent.name == "reward"


def _is_config(root: Entry) -> bool:
    """Other tools have a ``trainer`` and a ``data`` section too, so it takes a key that only verl has."""
    if any(child.name.partition(".")[0] in _OWN_SECTIONS for child in root.children):
        return root.parent is None or root.name != "reward"
    if root.parent is not None:
        return False
    is_deep = (key.count(".") >= 3 and key in config_keys.all_keys() for key, _ in _leaves(root))
    return bool(_base_config(root)) or any(is_deep)


def _base_config(root: Entry) -> str:
    """The primary config of verl's that the ``defaults`` list names."""
    items = (item for child in root.children if child.name == "defaults" for item in child.children)
    names = (item.scalar.value.lstrip("/").removesuffix(".yaml") for item in items if item.scalar)
    return next((name for name in names if name in CONFIG_NAMES), "")


def _leaves(entry: Entry, prefix: str = "") -> Iterator[tuple[str, Entry]]:
    for child in entry.children:
        if child.is_mapping and child.children:
            yield from _leaves(child, f"{prefix}{child.name}." if child.name != "<<" else prefix)
        elif child.name and child.name != "<<":
            yield prefix + child.name, child


def _check_config(source: Source, job: Job, root: Entry) -> None:
    places = {}
    for key, entry in _leaves(root):
        value = entry.value(UNKNOWN)
        is_empty_section = value in (None, {}) and key in config_keys.sections()
        if not is_empty_section and key.partition(".")[0] in config_keys.sections():
            is_written = entry.scalar is not None
            places[Setting(key, value, entry.start, is_literal=is_written, is_fixed=is_written)] = entry
    base = _base_config(root)
    launch = Launch(
        list(places),
        job.releases,
        base or None,
        # Which entry point reads the file is not written in it, and verl's own is the likeliest.
        migrates_reward=True,
        fully_async=any(setting.key.startswith("async_training.") for setting in places),
    )
    rewrites = keys.judge(source, job, launch)
    yaml_edits.add_edits(source, root, {places[setting]: (setting, new) for setting, new in rewrites.items()})
