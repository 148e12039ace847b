"""Checks a YAML file: verl configs, class paths, and the launch commands of job and CI files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import yaml

from verl_compat.catalog import config_keys
from verl_compat.check import absence
from verl_compat.check.findings import Edit, Source, UnreadableError
from verl_compat.check.launch import faults, jobs, keys, shell_scripts, yaml_edits
from verl_compat.check.launch.configs import CHECKOUT_PATH, Placement, configs_of, placements_of
from verl_compat.check.launch.keys import UNKNOWN, Launch, Setting
from verl_compat.check.launch.shell_text import Piece, Text, Word
from verl_compat.check.project import REFERENCE, FileTask
from verl_compat.check.yaml_tree import Entry, entries
from verl_compat.config.composition import MissingConfigError
from verl_compat.config.decisions import OWN_SECTION, WORKERS
from verl_compat.config.translation import CONFIG_NAMES
from verl_compat.config.yaml_file import misprint, package_of
from verl_compat.errors import ConfigError

_OWN_SECTIONS = ("actor_rollout_ref", "custom_reward_function")
_COMMAND = re.compile(r"-m\s+verl\.|\s[+\"']*(?:actor_rollout_ref|custom_reward_function)\.[\w.]+=")
_MEANT = re.compile(r"actor_rollout_ref|custom_reward_function|fsdp_config|ppo_\w*trainer|\bverl\.\w+\.")
_ESCAPES = {"'": re.compile("('')"), '"': re.compile(r"(\\(?:\r?\n[ \t]*|x..|u.{4}|U.{8}|.))")}


def check(source: Source, task: FileTask) -> None:
    try:
        found = entries(source.text)
    except UnreadableError as error:
        if not re.search(r"\{\{|\{%", source.text) or re.search(r"\btab\b", str(error)):
            raise
        if meant := _MEANT.search(source.text):
            problem = "This file was not checked: it does not parse, as a template may not until it is rendered"
            source.add_unchecked(meant.start(), source.path.name, problem)
        return
    for entry in found:
        if entry.scalar:
            _check_text(source, task, entry, entry.scalar.value)
        elif not entry.target and source.text.startswith("*", entry.value_start) and not entry.children:
            raise UnreadableError("this alias has no anchor before it", source.line_at(entry.value_start))
        elif not entry.is_mapping:
            _check_list(source, task, entry)
        elif entry.parent is None:
            _check_document(source, task, entry)
        elif _is_config(entry) and entry.name != "reward":
            _check_config(source, task, entry, "", _base_config(entry), _is_verl_tree(source, task))
    source.merge_findings()


def _check_text(source: Source, task: FileTask, entry: Entry, text: str) -> None:
    style = entry.scalar.style if entry.scalar else None
    start, end = entry.value_start + (style in ("'", '"')), entry.end - (style in ("'", '"'))
    if entry.key.startswith("hydra.searchpath"):
        path = CHECKOUT_PATH.fullmatch(text)
        if path and not configs_of(task.project).locate(path[1], source.path.parent):
            new = f"pkg://{path[1].replace('/', '.')}"
            problem = f"`{text}` is found only from the top of a verl checkout"
            finding = source.add(start, "search-path", text, task.releases, problem, f"Write {new}.")
            finding.edits = (Edit(start, end, new),) if source.text[start:end] == text else ()
    elif path_in_verl := absence.path_in(text):
        # Some of verl's own defaults name a class that is missing, in a section that it never instantiates.
        shipped = {release for release in task.releases if text in _shipped_targets(release)}
        absence.report(source, replace(task, releases=task.releases - shipped), entry.value_start, path_in_verl)
    elif _COMMAND.search(text):
        start = source.text.find("\n", start) + 1 if style in ("|", ">") else start
        shell_scripts.check_text(source, task, Text(_pieces(source.text[start:end], start, style or "")), start, end)


def _pieces(written: str, start: int, style: str) -> Iterator[Piece]:
    """The text of a scalar, with its escapes undone. Outside `|`, the end of a line is a space."""
    for place, part in enumerate(_ESCAPES[style].split(written) if style in _ESCAPES else [written]):
        if place % 2:
            yield Piece(yaml.safe_load(style + part + style), start)
        else:
            yield Piece(part if style == "|" else re.sub(r"\\?\r?\n", lambda m: " " * len(m[0]), part), start, True)
        start += len(part)


def _check_list(source: Source, task: FileTask, entry: Entry) -> None:
    """A command as a list of words, as Kubernetes and Docker take it."""
    siblings = entry.parent.children if entry.parent and entry.name in ("command", "args") else [entry]
    lists = [e for e in siblings if e is entry or (e.name in ("command", "args") and not e.is_mapping and e.children)]
    items = [item for found in sorted(lists, key=lambda e: e.name == "args") for item in found.children if item.scalar]
    texts = [item.scalar.value for item in items if item.scalar]
    is_meant = any(text.startswith("verl.") or jobs.is_only_verl(text.lstrip("+~")) for text in texts)
    overrides = [match for text in texts if (match := jobs.OVERRIDE.match(text)) and jobs.is_only_verl(match[3])]
    if entry is lists[0] and (overrides or (is_meant and (entry.name in ("command", "args") or "-m" in texts))):
        words = [_word(source, *pair) for pair in zip(items, texts, strict=True)]
        launcher = [Word.of([Piece("launcher", entry.start)])] * bool(jobs.OVERRIDE.match(texts[0]))
        shell_scripts.check_commands(source, task, [launcher + words])


def _word(source: Source, item: Entry, text: str) -> Word:
    start = source.text.find(text, item.value_start, item.end)
    return Word.of([Piece(text, max(start, item.value_start), start >= 0, is_fixed="$" not in text)])


@cache
def _shipped_targets(release: str) -> set[str]:
    variants = (config_keys.defaults(release, variant) for variant in config_keys.VARIANTS)
    return {value for defaults in variants for key, value in defaults.items() if key.endswith("._target_")}


def _check_document(source: Source, task: FileTask, root: Entry) -> None:
    placed = _placed(source, task)
    header = package_of(source.text)
    unplaced = (header or "").removeprefix("_global_").lstrip(".")
    packages = {unplaced if found.package is None else found.package for found in placed} or {unplaced}
    compositions = [found.composition for found in placed]
    names = {name for composition in compositions for name in composition.verl_files}
    bases = [name for name in CONFIG_NAMES if name in names]
    if task.project.has_hydra_configs:
        _check_defaults(source, task, root)
    if any(composition.has_trainer for composition in compositions):
        is_config = True
    elif names or (not placed and not header and source.path.parent.name == "reward"):
        is_config = False  # one for SFT or the like, or most likely one that lands under `reward`
    else:
        is_config = _is_config(root, f"{unplaced}." if unplaced else "") and packages == {unplaced}
    base = _base_config(root) or (
        bases[-1] if len({frozenset(c.verl_files) for c in compositions}) == 1 and bases else ""
    )
    for package in sorted(packages) if is_config else ():
        may_rewrite = len(packages) == 1 and _is_verl_tree(source, task)
        _check_config(source, task, root, f"{package}." if package else "", base, may_rewrite)


def _placed(source: Source, task: FileTask) -> list[Placement]:
    return placements_of(task.project).of.get(source.path, []) if task.project.has_hydra_configs else []


def _is_verl_tree(source: Source, task: FileTask) -> bool:
    """False if the file is a part of a config that the project composes from its own files alone."""
    placed = _placed(source, task)
    return all(found.composition.verl_files for found in placed)


def _workers(source: Source, task: FileTask) -> set[bool]:
    """For the jobs that take the file in, whether they switch the legacy workers off."""
    placed = _placed(source, task)
    chosen = task.project.workers.get(source.path) or [found.composition.own_values.get(WORKERS) for found in placed]
    return {value == "disable" for value in chosen}


def _check_defaults(source: Source, task: FileTask, root: Entry) -> None:
    listed = next((child for child in root.children if child.name == "defaults" and not child.is_mapping), None)
    placements = placements_of(task.project)
    for primary in dict.fromkeys(placements.primaries.get(source.path, ())) if listed else ():
        for release in task.releases:
            try:
                placements.compose(primary, release)
            except ConfigError as error:
                missing = error if isinstance(error, MissingConfigError) else None
                holder = missing.holder if missing and missing.holder in placements.primaries else primary
                if listed is None or holder != source.path:
                    continue
                if missing and jobs.releases_with_config(missing.name):
                    jobs.report_missing_config(source, _item(source, listed, missing.name), missing.name, release)
                elif _is_config(root) or "verl" in source.text:
                    problem = f"The files that this config takes in were not checked: {str(error).rstrip('.')}"
                    source.add_unchecked(listed.start, source.path.name, problem)


def _item(source: Source, listed: Entry, name: str) -> int:
    stem = name.rpartition("/")[2]
    return next((item.start for item in listed.children if stem in source.text[item.start : item.end]), listed.start)


def _is_config(root: Entry, prefix: str = "") -> bool:
    """Other tools have a ``trainer`` and a ``data`` section too, so it takes a key that only verl has."""
    if any(f"{prefix}{child.name}".partition(".")[0] in _OWN_SECTIONS for child in root.children):
        return True
    if root.parent is not None:
        return False
    is_deep = (key.count(".") >= 3 and key in config_keys.all_keys() for key, _ in _leaves(root, prefix))
    return bool(_base_config(root)) or prefix[:-1] in config_keys.sections() or any(is_deep)


def _base_config(root: Entry) -> str:
    """The primary config of verl's that the ``defaults`` list names."""
    items = (item for child in root.children if child.name == "defaults" for item in child.children)
    names = (item.scalar.value.lstrip("/").removesuffix(".yaml") for item in items if item.scalar)
    return next((name for name in names if name in CONFIG_NAMES), "")


def _leaves(entry: Entry, prefix: str = "") -> Iterator[tuple[str, Entry]]:
    """Aliases are followed only for verl's sections, which are few and shallow, so that no file can swell."""
    follows = not prefix or prefix[:-1] in config_keys.sections()
    for name, child in _members(entry, follows).items():
        if child.target and child.target.is_mapping and prefix + name in config_keys.sections():
            child = child.target
        if child.is_mapping and child.children:
            yield from _leaves(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _members(entry: Entry, follows: bool) -> dict[str, Entry]:
    """The keys of a mapping. Its own beat those that `<<` merges in, and of those the first wins."""
    members: dict[str, Entry] = {}
    stack, seen = [entry], {entry}
    while stack:
        mapping = stack.pop()
        members |= {c.name: c for c in mapping.children if c.name not in ("", "<<") and c.name not in members}
        merges = (child for child in mapping.children if child.name == "<<" and follows)
        listed = [item for m in merges for item in (m.children if m.children and not m.is_mapping else [m])]
        new = [found for found in dict.fromkeys(item.target or item for item in listed) if found not in seen]
        seen.update(new)
        stack += reversed(new)
    return members


def _check_config(source: Source, task: FileTask, root: Entry, prefix: str, base: str, may_rewrite: bool) -> None:
    places = {}
    for key, entry in _leaves(root, prefix):
        value = (entry.target or entry).value(UNKNOWN)
        if key in (f"{prefix}defaults", "hydra") or (value in (None, {}) and key in config_keys.sections()):
            continue
        refers = entry.scalar is not None and re.search(REFERENCE, entry.scalar.value) and not key.startswith("hydra.")
        if refers or key.partition(".")[0] in config_keys.sections() or key.startswith(f"{OWN_SECTION}."):
            is_written = entry.scalar is not None
            if problem := entry.scalar and misprint(entry.scalar, False):
                raise UnreadableError(problem, source.line_at(entry.value_start))
            places[Setting(key, value, entry.start, is_literal=is_written, is_fixed=is_written)] = entry
    values = {key: value for found in _placed(source, task) for key, value in found.composition.own_values.items()}
    values |= {setting.key: setting.value for setting in places}
    classes = {key: value for key, value in values.items() if key.endswith("._target_")}
    workers = _workers(source, task)
    is_in_doubt = len(workers) > 1 and task.target in config_keys.releases_with(WORKERS)
    launch = Launch(
        list(places),
        task.releases,
        base or None,
        # Which entry point reads the file is not written in it, and verl's own is the likeliest.
        migrates_reward=True,
        fully_async=any(setting.key.startswith("async_training.") for setting in places),
        may_rewrite=may_rewrite and not is_in_doubt,
        around=({WORKERS: "disable"} if workers == {True} else {}) | classes,
    )
    rewrites = {places[setting]: (setting, new) for setting, new in keys.judge(source, task, launch).items()}
    faults.check_settings(source, launch)
    yaml_edits.add_edits(
        source, root, rewrites, prefix, partial(keys.with_their_references, source, task, list(places))
    )
