"""Translates the arguments of a job for the installed verl, and the keys of the project's own YAML."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog import config_files
from verl_compat.catalog.maths import INSTALLED, KEY, parse_like
from verl_compat.check.launch import jobs
from verl_compat.check.launch.configs import CHECKOUT_PATH, Composed, Configs, Program
from verl_compat.check.launch.keys import Setting, hydra_takes, schema_of
from verl_compat.check.launch.reads import is_read, keys_read_under
from verl_compat.check.launch.shell_scripts import ENTRY_POINTS
from verl_compat.check.launch.shell_words import option
from verl_compat.check.output import shown
from verl_compat.check.survey import Request, survey
from verl_compat.config import Change, translate_overrides
from verl_compat.config.composition import Composition, compose
from verl_compat.config.decisions import BY_MATHS, BY_OUR_JOBS
from verl_compat.config.display import HIDDEN, may_show
from verl_compat.config.dropped import changes_for_settings
from verl_compat.config.moves import spellings
from verl_compat.config.overrides import parse_overrides, spelled
from verl_compat.config.schema import Schema
from verl_compat.config.translation import CONFIG_NAMES, run_translation, schema_for
from verl_compat.config.tree import lineage, without_empty_sections
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed.detection import detect
from verl_compat.launch.arguments import Arguments, is_verl_override
from verl_compat.launch.own_settings import MARK, OwnSettings


class Translated(NamedTuple):
    arguments: list[str]
    changes: list[str]
    #: Each of these stops the job, unless it has `--allow-loss`.
    problems: list[str]
    #: The module to start in place of verl's.
    module: str | None = None
    #: The settings that would be dropped, as far as the arguments and the composed config tell.
    dropped_keys: frozenset[str] = frozenset()
    #: The settings that verl would drop, and the program's own code reads.
    own_keys: frozenset[str] = frozenset()
    own_settings: OwnSettings | None = None


def translate_arguments(
    module: str | None, arguments: Sequence[str], source: str | None, script: str = "", like: str | None = None
) -> Translated:
    """Only overrides of verl's keys change. ``module`` is None for a script."""
    program, configs, release = Program(module or script, bool(module)), configs_here(), detect().release
    try:
        composed: Composed | None = configs.compose(program, arguments, Path.cwd(), release)
    except ConfigError:
        composed = None
    tree = composed.composition if composed else None
    if program.is_verl and not (tree.has_trainer if tree else module in ENTRY_POINTS or _is_trainer(module)):
        if like:
            raise ConfigError(f"{module} does not take the trainer's config, so it would ignore --like. Leave it out.")
        return Translated(list(arguments), [f"{module} does not take the trainer's config. Its arguments stay."], [])
    if tree and not tree.has_trainer and not any(jobs.is_only_verl(word.lstrip("+~")) for word in arguments):
        return Translated(list(arguments), [], [])
    file = None if program.is_verl else configs.file_of(program, Path.cwd())
    keys_read = cache(lambda: keys_read_under(file.parent) if file else set())
    name = (option(arguments, "--config-name", "-cn") or ENTRY_POINTS.get(module or "", "")).removesuffix(".yaml")
    choices = set(composed.choices if composed else ()) - {word for word in arguments if "model_engine" in word}
    words = Arguments(arguments, is_for_hydra=program.is_verl or bool(tree), choices=choices)
    given = words.overrides
    job = _Translation(given, source, like, name, tree, lambda key: is_read(key, keys_read()))

    def alone(word: str) -> list[str]:
        return _Translation([word], source, like, name, tree, job.reads).translated()

    own_settings = job.for_own_files()
    overrides = job.translated() + [MARK] * bool(own_settings)
    overrides += _search_path(composed, arguments) if composed else []
    changes = [change.message for change in job.changes if not change.lost]
    problems = [change.message for change in job.changes if change.lost]
    new = list(arguments)
    if overrides != given:
        new, misplaced = words.replaced(overrides, job.origins, alone)
        changes += _differences(given, [word for word in overrides if word != MARK])
        problems += misplaced
    if like and (tree or program.is_verl):
        new = _with_like(new, like, after=overrides)
    problems += [] if tree else _faults_of_own_config(arguments, name)
    dropped_keys = frozenset(change.key for change in job.changes if change.lost)
    return Translated(new, changes, problems, None, dropped_keys, frozenset(job.own_keys), own_settings)


def configs_here() -> Configs:
    """The job is about to start, so its defaults lists may read the environment."""
    configs = Configs(map(Path, sys.path))
    configs.composition = cache(partial(compose, resolves=True))
    return configs


class _Translation:
    def __init__(
        self,
        given: list[str],
        source: str | None,
        like: str | None,
        name: str,
        tree: Composition | None,
        reads: Callable[[str], bool],
    ) -> None:
        self.given, self.source, self.tree, self.reads = parse_overrides(given), source, tree, reads
        self.values = {key: value for override in self.given for key, value in override.values.items()}
        self.is_own_tree = tree is not None and not tree.verl_files
        # An override would beat a value of the program's own, so a default is pinned only in a config that we see.
        # None pins those that `build(source=...)` does.
        self.pins = None if source and tree and not self.is_own_tree else False
        self.schema: Schema = (
            schema_of(tree, self.values, detect().release)
            if tree
            else schema_for(self.values, None, name if name in CONFIG_NAMES else None)
        )
        maths = like or self.values.get(KEY) or (tree.values.get(KEY) if tree else None) or source or INSTALLED
        #: By key and kind. A translation by itself is for plain verl, but this job goes through our stages.
        self.kept_by_us = {*BY_OUR_JOBS, *(() if maths == INSTALLED else BY_MATHS)}
        self.changes: list[Change] = []
        self.own_keys: set[str] = set()

    def translated(self) -> list[str]:
        """The overrides. One that the project reads, or whose tree is its own, stays beside its new name."""
        name = "ppo_megatron_trainer" if self.schema.backend == "megatron" else "ppo_trainer"
        name = f"fully_async_{name}" if self.schema.fully_async else name
        texts = [override.text for override in self.given]
        is_named = self.tree or self.schema.fully_async or self.schema.backend == "megatron"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", VerlCompatWarning)
            config_name = name if is_named else None
            result = translate_overrides(
                texts, source=self.source, strict=False, pin_defaults=self.pins, config_name=config_name
            )
        pinned = {key for change in result.changes if change.kind == "default" for key in change.to}
        unwanted = {key for key in pinned if not self._has_verl_default(key)}
        written = [override for override in parse_overrides(result.overrides) if override.key not in unwanted]
        now = {key for override in written for key in override.values}
        staying = [
            override
            for override in self.given
            if not now.issuperset(override.values) and self._must_stay(override.prefix, override.key)
        ]
        changes = [c for c in result.changes if not (c.kind == "default" and unwanted.intersection(c.to))]
        self._note(changes, {key for override in staying for key in override.values})
        return [override.text for override in staying] + [
            o.text if o.text in texts or self._takes(o.prefix, o.key) else "++" + o.text.lstrip("+") for o in written
        ]

    def origins(self, key: str) -> set[str]:
        """The keys whose value may have moved to this one, and the sections around them."""
        moved = {change.key for change in self.changes if key in change.to} | {name.key for name in spellings(key)}
        return {section for origin in moved for section in lineage(origin)}

    def for_own_files(self) -> OwnSettings | None:
        """What translation does to the project's own YAML."""
        own = without_empty_sections(self.tree.own_values) if self.tree else {}
        if not own:
            return None
        job = run_translation(dict(own), self.source, self.schema)
        hidden = {*self.values, *(name.key for key in self.values for name in spellings(key))}
        gone = [key for key in own if key not in job.values]
        staying = {key for key in gone if self._must_stay("", key)}
        # In a tree of the project's own, a value changes only where verl now has another word for it.
        converted = {change.key for change in job.changes if change.kind == "meaning" and not change.lost}
        changes = [c for c in changes_for_settings(job) if c.lost or c.to or c.key in converted]
        self._note([change for change in changes if change.key not in hidden], staying)
        values = {
            key: value
            for key, value in job.values.items()
            if job.origin(key) not in hidden
            if key not in own or (own[key] != value and (key in converted or not self.is_own_tree))
        }
        # verl's dataclasses refuse what is left behind.
        refused = dict.fromkeys(".".join(f) for key in gone if key not in staying and (f := self.schema.field(key)))
        return OwnSettings(values, list(refused)) if values or refused else None

    def _note(self, changes: list[Change], staying: set[str]) -> None:
        """What the project's own code reads, or our stages act on, is not dropped."""
        changes = [change for change in changes if (change.key, change.kind) not in self.kept_by_us]
        self.own_keys |= {c.key for c in changes if c.lost and c.key in staying and self.reads(c.key)}
        self.changes += [c for c in changes if not (c.lost and c.key in self.own_keys)]

    def _has_verl_default(self, key: str) -> bool:
        names = {key, *(name.key for name in spellings(key))}
        return self.tree is not None and key in self.tree.values and names.isdisjoint(self.tree.own_values)

    def _must_stay(self, prefix: str, key: str) -> bool:
        if self.is_own_tree:
            return self._takes(prefix, key)
        is_taken = self._takes(prefix, key) if self.tree else "+" in prefix or self.schema.declares(key)
        return is_taken and not self.schema.field(key) and self.reads(key)

    def _takes(self, prefix: str, key: str) -> bool:
        is_added = any("+" in override.prefix and override.key == key for override in self.given)
        return not self.tree or prefix == "~" or hydra_takes(Setting(key, 0, 0, prefix, is_added=is_added), self.tree)


def _search_path(composed: Composed, arguments: Sequence[str]) -> list[str]:
    """An override for a config that looks for verl's files in a checkout, where there is none."""
    if composed.needs_checkout:
        return [jobs.SEARCH_PATH]
    paths = [
        f"pkg://{match[1].replace('/', '.')}"
        if (match := CHECKOUT_PATH.fullmatch(path)) and not Path(path.removeprefix("file://")).is_dir()
        else path
        for path in composed.search_path
    ]
    is_overridden = any(word.lstrip("+").startswith("hydra.searchpath=") for word in arguments)
    return [] if is_overridden or paths == list(composed.search_path) else [f"hydra.searchpath={spelled(paths)}"]


def settings_in(arguments: Sequence[str]) -> dict[str, object]:
    """The values that the overrides give to verl's keys."""
    given = parse_overrides([word for word in arguments if is_verl_override(word) and not word.startswith("~")])
    return {key: value for override in given for key, value in override.values.items()}


def _is_trainer(module: str | None) -> bool:
    entry = config_files.entry_points(detect().release).get(module or "")
    return entry is not None and entry.config_name.endswith("ppo_trainer")


def _differences(old: list[str], new: list[str]) -> list[str]:
    before, after = set(old), set(new)
    gone, added = (word for word in old if word not in after), (word for word in new if word not in before)
    return [*(f"- {_shown(word)}" for word in gone), *(f"+ {_shown(word)}" for word in added)]


def _shown(override: str) -> str:
    """A script may have taken the value from the environment."""
    name, _, text = override.partition("=")
    (parsed,) = parse_overrides([override])
    is_plain = not text or all(may_show(key, value) for key, value in parsed.values.items())
    return override if is_plain else f"{name}={HIDDEN}"


def _faults_of_own_config(arguments: Sequence[str], name: str) -> list[str]:
    """For a config that could not be composed. Nothing in it can be translated."""
    folders = option(arguments, "--config-path", "-cp"), option(arguments, "--config-dir", "-cd")
    files = (Path(folder, f"{name}.yaml") for folder in folders if folder)
    file = next((file for file in files if file.is_file()), None)
    if file is None or file.resolve().is_relative_to(detect().path.resolve()):
        return []
    release = detect().release
    return [
        f"{shown(finding.path)}:{finding.line}: {finding.message}"
        + f" `verl-compat fix --to {release}` may fix it." * bool(finding.fails_on)
        for finding in survey([file], Request(frozenset([release]))).findings
        if finding.severity == "error"
    ]


def check_like(text: str, arguments: Sequence[str]) -> str:
    """The maths that `--like` names."""
    like = parse_like(text)
    for word in filter(_sets_key, arguments):
        if parse_like(word.partition("=")[2].strip("'\"")) != like:
            raise ConfigError(f"--like {like} and {word} disagree. Keep one of them.")
    return like


def _with_like(arguments: list[str], like: str, *, after: Sequence[str]) -> list[str]:
    """Hydra wants all overrides side by side, so ours follows the others."""
    if any(map(_sets_key, arguments)):
        return arguments
    place = max((place + 1 for place, word in enumerate(arguments) if word in after), default=len(arguments))
    return [*arguments[:place], f"++{KEY}={like}", *arguments[place:]]


def _sets_key(word: str) -> bool:
    return word.lstrip("+").startswith(f"{KEY}=")
