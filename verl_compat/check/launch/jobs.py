"""Judges one command that starts a job: its entry point, its config and its overrides."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog import KNOWN_RELEASES, config_files, history, span
from verl_compat.catalog.config_keys import is_only_verl as is_only_verl
from verl_compat.catalog.releases import in_order, read_ranges
from verl_compat.check import absence
from verl_compat.check.findings import Releases, Source
from verl_compat.check.launch import faults, keys
from verl_compat.check.launch.configs import Program, configs_of
from verl_compat.check.launch.keys import BOTH, UNKNOWN, Launch, Rewrite, Setting, hydra_takes, note_added
from verl_compat.check.launch.shell_text import Text, Word, is_known
from verl_compat.check.project import FileTask
from verl_compat.config.composition import Composition, MissingConfigError
from verl_compat.config.decisions import FILTER_GROUPS, OUR_KEYS, OWN_SECTION, V1_TRAINER, WORKERS
from verl_compat.config.display import pasted_character
from verl_compat.config.history import other_configs_with
from verl_compat.config.overrides import parse_overrides
from verl_compat.config.tree import Opaque
from verl_compat.errors import ConfigError

OVERRIDE = re.compile(r"(\+\+|\+|(~)|)([A-Za-z_]\w*(?:\.[\w-]+)*)(?(2)(?:=|$)|=)")
SEARCH_PATH = "hydra.searchpath=[pkg://verl.trainer.config]"

_INTERPRETER = re.compile(r"(.*/)?(python[\d.]*|torchrun|deepspeed|accelerate|uv)|.*[\0\1]")
_MODULE_FLAG = re.compile(r"(?:-[uBOEsIqd]*m|--module=?)(.*)")
_RUNNERS = re.compile(r"torch\.distributed\.\w+|debugpy|pdb|cProfile|accelerate\..*|coverage")
_FEEDERS = re.compile(r"(.*/)?(xargs|parallel)")
#: Text that is not known, or braces, where a key should be.
_UNSEEN_KEY = re.compile(r"[^=]*\0|[^=]*\{[^=]*,")
_FLAG = re.compile(r"-[-\w]+(=|$)", re.ASCII)
_FLAG_WITH_VALUE = re.compile(r"--config-(path|name|dir)|-c[pnd]?|--cfg|-p|--package|--experimental-rerun")
_ANY_OVERRIDE = re.compile(r"(?!-)[ \t]*[+~]*[\w./@$:\0\1-]+[ \t]*(?:=(.*)|(?<=[\0\1]))|[ \t]*~[\w./@-]+", re.A | re.S)
_ABSENT = "is not in this program's config, so Hydra refuses it"
_MISSPELT = "Check the spelling, or add a key of your own with `+`."


class Start(NamedTuple):
    program: Program
    #: The word that names the program, and those after it.
    word: Word
    arguments: list[Word]
    #: A launcher such as `xargs` adds arguments from its input.
    is_fed: bool = False


def only_run_reads(values: Mapping[str, object], module: str, release: str) -> list[str]:
    """The keys among ``values`` that verl's entry point ``module`` ignores and `verl_compat.run` reads."""
    found = [key for key in OUR_KEYS if any(name.startswith(key) for name in values)]
    is_main = module == "verl.trainer.main_ppo" and values.get("trainer.use_v1") is not False
    if values.get(FILTER_GROUPS) not in (None, False) and not (is_main and release in read_ranges(V1_TRAINER)):
        found.append(FILTER_GROUPS)
    return found


def find_start(words: list[Word]) -> Start | None:
    """The Python program of a command, behind any launcher. A command with verl's overrides has one, seen or not."""
    start = _start(words)
    before = words[: len(words) - len(start.arguments)] if start else []
    return start and start._replace(is_fed=any(_FEEDERS.fullmatch(word.text) for word in before))


def _start(words: list[Word]) -> Start | None:
    in_python = False
    for place, word in enumerate(words):
        if flag := _MODULE_FLAG.fullmatch(word.text):
            at = place if flag[1] else place + 1
            name = flag[1] or "".join(following.text for following in words[at : at + 1])
            is_name = re.fullmatch(r"[\w.\0\1]+", name) and not _RUNNERS.fullmatch(name)
            if is_name and (in_python or name.startswith("verl.")):
                return Start(Program(name, is_module=True), words[at], words[at + 1 :])
        elif word.text.endswith(".py") and "=" not in word.text and (in_python or not place):
            of_verl = re.fullmatch(r"(?:.*/)?(verl(?:/\w+)+)\.py", word.text)
            is_verl = of_verl and history.releases_with(of_verl[1].replace("/", "."))
            program = Program(of_verl[1].replace("/", "."), True) if of_verl and is_verl else Program(word.text, False)
            return Start(program, word, words[place + 1 :])
        in_python |= bool(_INTERPRETER.fullmatch(word.text))
    return Start(Program("", is_module=False), words[0], words[1:]) if _has_verl_keys(words[1:]) else None


def judge(source: Source, task: FileTask, start: Start, is_translated: bool) -> dict[Word, tuple[Setting, Rewrite]]:
    """Adds the findings to ``source``, and gives the rewrites that are certain. `run` handles a translated job."""
    program, word, arguments, is_fed = start
    releases = task.releases
    if program.is_verl and is_known(program.name):
        releases = frozenset(history.releases_with(program.name)) & releases
        if word.start >= 0:
            absence.report(source, task, word.start, program.name, "missing-entry-point", _line(source, word))
    if is_translated or not releases:
        return {}
    compositions, doubt = _compose(source, task, start, releases)
    if program.is_verl and word.start >= 0:
        keys_given = {one.text.partition("=")[0].lstrip("+") if _is_seen(one) else "*" for one in arguments}
        faults.check_program(source, program.name, word.start, _line(source, word), keys_given, releases)
    uses_verl = any(composition.verl_files or composition.has_trainer for composition in compositions.values())
    if not (uses_verl or _has_verl_keys(arguments)):
        takes_config = any(program.name in config_files.entry_points(release) for release in releases)
        if doubt and program.is_verl and (takes_config or not is_known(program.name)):
            _unchecked(source, start, word, doubt)
        return {}
    if not program.name and _override(word):
        doubt = "its overrides start a new command. A comment or a space may have cut the line above"
    unseen = next((w for w in arguments if _UNSEEN_KEY.match(w.text) and _is_argument(w, arguments)), None)
    unseen = word if is_fed else unseen
    if doubt or unseen:
        _unchecked(source, start, word if doubt else unseen or word, doubt or "an argument is known only when it runs")
    if compositions and not is_fed:
        _check_syntax(source, start, frozenset(compositions))
    settings = {setting: argument for argument in arguments for setting in _settings(source, task, argument)}
    if program.is_verl:
        _report_our_keys(source, list(settings), program.name, releases)
    if compositions and uses_verl and not any(composition.has_trainer for composition in compositions.values()):
        _judge_other_config(source, list(settings), compositions)
        return {}
    _note_workers(task, list(settings), compositions.values())
    file = None if program.is_verl else configs_of(task.project).file_of(program, source.path.parent)
    launch = Launch(
        [one for one in settings if one.key.startswith(OWN_SECTION) or not one.key.startswith(OUR_KEYS)],
        releases if doubt else frozenset(compositions),
        compositions=_as_meant(compositions, arguments),
        migrates_reward=_migrates(task, program),
        fully_async=any(setting.key.startswith("async_training.") for setting in settings),
        # What we cannot see, or what is the project's own, may well work as it is.
        may_rewrite=not doubt and all(composition.verl_files for composition in compositions.values()),
        program=file,
    )
    first = len(source.findings)
    rewrites = keys.judge(source, task, launch)
    faults.check_settings(source, launch)
    if doubt:
        # The config that we have not seen may have any key, and the program may read it.
        source.findings[first:] = [one for one in source.findings[first:] if one.rule != "override-prefix"]
        for finding in source.findings[first:]:
            finding.is_certain = False
    elif program.is_verl and not is_fed and word.start >= 0 and all(map(_is_seen, arguments)):
        faults.check_mandatory(source, launch, word.start, _line(source, word))
    return {settings[setting]: (setting, new) for setting, new in rewrites.items()}


def _is_seen(word: Word) -> bool:
    """Whether it cannot hide further overrides, or be a flag with which Hydra only prints something."""
    return is_known(word.text.partition("=")[0]) and not re.match(r"--(cfg|help|info)|-[chi]$|.*\{[^=]*,", word.text)


def _check_syntax(source: Source, start: Start, releases: Releases) -> None:
    """Each argument must be a flag or an override. The message does not quote it, since it may hold a secret."""
    texts = [word.text for word in start.arguments]
    is_sweep = any(text in ("-m", "--multirun") or "hydra.mode=" in text or not is_known(text[:1]) for text in texts)
    for word, before in zip(start.arguments, ["", *texts], strict=False):
        text = word.text
        if word.start < 0 or _FLAG.match(text) or _FLAG_WITH_VALUE.fullmatch(before) or _UNSEEN_KEY.match(text):
            continue
        match = _ANY_OVERRIDE.fullmatch(text)
        values = _values(re.sub(r"[\0\1]+", "a", match[1] or "")) if match else None
        if values is not None and (is_sweep or not isinstance(values.get(""), Opaque)):
            continue
        if odd := pasted_character(text):
            advice = f"It has {odd}, as text from a web page may. Type it anew."
        elif values is not None:
            advice = "Its commas make it a sweep. Put brackets or quotes around the value, or add --multirun."
        else:
            advice = "The form is key=value. Look at its quotes, and at the spaces around the `\\` that ends a line."
        # Another program may take arguments of its own out first, and a variable may hold more than we saw.
        is_written_out = all(word.start <= piece.start < word.end for piece in word.pieces if piece.text)
        if start.program.is_verl and is_known(text) and is_written_out:
            problem = "Hydra cannot read this argument"
            source.add(word.start, "invalid-value", start.program.name, releases, problem, advice, _line(source, word))
        else:
            _unchecked(source, start, word, f"Hydra may not be able to read this argument. {advice[:-1]}")


def _compose(source: Source, task: FileTask, start: Start, releases: Releases) -> tuple[dict[str, Composition], str]:
    """The config on each release that has it, and why it could not be told, if so."""
    configs, near = configs_of(task.project), source.path.parent
    texts = [argument.text for argument in start.arguments]
    compositions, doubt = {}, ""
    for release in in_order(releases):
        try:
            compositions[release], _, needs_checkout, _ = configs.compose(start.program, texts, near, release)
        except MissingConfigError as error:
            if not releases_with_config(error.name):
                doubt = f"Hydra would not find {error.name} in the project"
            elif error.holder is None:
                stem = error.name.rpartition("/")[2].removesuffix(".yaml")
                named = next((word for word in start.arguments if word.text.endswith((stem, f"{stem}.yaml"))), None)
                if (named or start.word).start >= 0:
                    report_missing_config(source, (named or start.word).start, error.name, release)
        except ConfigError as error:
            doubt = str(error).rstrip(".")
        else:
            if needs_checkout and start.word.start >= 0 and not configs.locate("verl/trainer/config", near):
                problem = f"`{start.program.name}` finds its config only from the top of a verl checkout"
                advice = f"Add '{SEARCH_PATH}', or start it with `verl-compat run`."
                place = start.word.start, "search-path", start.program.name
                source.add(*place, [release], problem, advice, _line(source, start.word))
    return compositions, doubt


def _as_meant(compositions: dict[str, Composition], arguments: list[Word]) -> dict[str, Composition]:
    """Leaves out the releases that lack `model_engine`, whose FSDP config would refuse each key of another engine."""
    chooses = any(argument.text.startswith("model_engine=") for argument in arguments)
    return {release: found for release, found in compositions.items() if not chooses or found.declares("model_engine")}


def _note_workers(task: FileTask, settings: list[Setting], compositions: Iterable[Composition]) -> None:
    given = [setting.value for setting in settings if setting.key == WORKERS]
    for composition in compositions:
        chosen = given[-1] if given else composition.own_values.get(WORKERS)
        for place in (part.file.place for part in composition.parts):
            if isinstance(place, Path):
                task.project.workers.setdefault(place, set()).add(str(chosen) if chosen else None)


def _migrates(task: FileTask, program: Program) -> bool:
    if program.is_verl:
        return any(history.releases_with(f"{program.name}:migrate_legacy_reward_impl"))
    return task.project.mentions("migrate_legacy_reward_impl")


def _unchecked(source: Source, start: Start, word: Word, reason: str) -> None:
    visible = next((one for one in (word, start.word, *start.arguments) if one.start >= 0), word)
    name = start.program.name if start.program.name and is_known(start.program.name) else "this job"
    source.add_unchecked(visible.start, name, f"Not all of {name} was checked: {reason}", _line(source, visible))


def _report_our_keys(source: Source, settings: list[Setting], module: str, releases: Releases) -> None:
    values = {setting.key: setting.value for setting in settings}
    ignored = {release: only_run_reads(values, module, release) for release in releases}
    for setting in (setting for setting in settings if setting.offset >= 0):
        for key in filter(setting.key.startswith, (*OUR_KEYS, FILTER_GROUPS)):
            if where := [release for release in releases if key in ignored[release]]:
                advice = "verl_compat reads it. Start the job with `verl-compat run` in place of `python`."
                place = setting.offset, "inert-key", key
                source.add(*place, where, f"`{key}` is accepted and not read", advice, setting.statement_line)


def _has_verl_keys(words: list[Word]) -> bool:
    return any((match := _override(word)) and is_only_verl(match[3]) for word in words)


def _override(word: Word) -> re.Match[str] | None:
    match = OVERRIDE.match(word.text)
    return match if match and not match[3].startswith("hydra.") else None


def _is_argument(word: Word, arguments: list[Word]) -> bool:
    """False for the value of a flag, such as the folder of the config."""
    before = arguments[arguments.index(word) - 1].text if word != arguments[0] else ""
    return before not in ("--config-path", "-cp", "--config-dir", "-cd")


def _line(source: Source, word: Word) -> int:
    statement = next((piece.statement for piece in word.pieces if piece.text), -1)
    return source.line_at(statement if statement >= 0 else word.start)


def _settings(source: Source, task: FileTask, word: Word) -> Iterator[Setting]:
    match = _override(word)
    if match is None or ("." not in match[3] and match[3] != "model_engine" and "={" not in word.text):
        return
    text, (prefix, _, key) = Text(word.pieces), match.groups()
    written, pieces = word.text[match.end() :], text.cut(match.end(), len(word.text))
    offset, line = text.cut(0, 1)[0].start, _line(source, word)
    is_fixed = all(piece.is_fixed for piece in word.pieces)
    if prefix == "~":
        values: dict[str, object] = {"": Opaque("", deletes=True)}
    else:
        # A variable that is empty by default is there to be set.
        values = (_values(written) if is_known(written) and (written or is_fixed) else None) or {"": UNKNOWN}
    if offset >= 0 and (path := absence.path_in(str(values.get("")))):
        absence.report(source, task, offset, path, statement_line=line)
    for inside, value in values.items():
        is_literal = not inside and is_fixed and all(p.is_in_place and word.start <= p.start < word.end for p in pieces)
        # Hydra merges a dict into the section, with or without a plus.
        yield Setting(key + inside, value, offset, "++" if inside and prefix else prefix, is_literal, is_fixed, line)


@cache
def _values(text: str) -> dict[str, object] | None:
    """The value under the empty key, or else what each key of a dict holds. None if Hydra cannot read it."""
    try:
        (override,) = parse_overrides([f"value={text}"])
    except ConfigError:
        return None
    return {key.removeprefix("value"): value for key, value in override.values.items()}


def value_of(text: str) -> object:
    return (_values(text) or {}).get("", UNKNOWN)


def _judge_other_config(source: Source, settings: list[Setting], compositions: Mapping[str, Composition]) -> None:
    """For SFT and the like. Their keys have no decisions, so only what Hydra itself refuses is found."""
    note_added(settings)
    for setting in settings:
        key = setting.key
        refusing = [release for release, found in compositions.items() if not hydra_takes(setting, found)]
        if not refusing or setting.offset < 0:
            continue
        if setting.prefix == "+":
            rule, problem, advice = "override-prefix", "is already in the config, so Hydra refuses the `+`", BOTH
        elif places := " ".join(other_configs_with(key)):
            rule, problem, advice = "removed-key", _ABSENT, places
        elif taking := compositions.keys() - set(refusing):
            rule, problem, advice = "removed-key", _ABSENT, f"It is in {span(taking)}."
        else:
            rule, problem, advice = "override-prefix", "is not in the config, so Hydra refuses it", _MISSPELT
        source.add(setting.offset, rule, key, refusing, f"`{key}` {problem}", advice, setting.statement_line)


def releases_with_config(name: str) -> list[str]:
    """The releases that have a config of this name, in a group or as a primary config."""
    end = f"/config/{name.removesuffix('.yaml')}"
    return [release for release in KNOWN_RELEASES if any(file.endswith(end) for file in config_files.files(release))]


def report_missing_config(source: Source, offset: int, name: str, release: str) -> None:
    advice = f"It is in {span(releases_with_config(name))}."
    if release in releases_with_config(name):
        advice = "Add the folder of verl's that has it to hydra.searchpath, as in pkg://verl.trainer.config."
    source.add(offset, "missing-config", name, [release], f"Hydra cannot find the config `{name}`", advice)
