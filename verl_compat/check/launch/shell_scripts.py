"""Finds the jobs that a shell script starts, and the overrides that reach each."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

from verl_compat.check import absence
from verl_compat.check.findings import Edit, Source
from verl_compat.check.launch import keys
from verl_compat.check.launch.keys import UNKNOWN, Launch, Setting
from verl_compat.check.launch.shell_words import Word, commands, option
from verl_compat.check.project import Job
from verl_compat.config.job import Opaque
from verl_compat.config.overrides import parse_overrides
from verl_compat.config.translation import CONFIG_NAMES
from verl_compat.errors import ConfigError

#: verl's entry points that take the trainer's config, and the primary config of each.
ENTRY_POINTS = {
    "verl.trainer.main_ppo": "ppo_trainer",
    "verl.trainer.main_ppo_v0": "ppo_trainer",
    "verl.trainer.main_ppo_sync": "ppo_trainer",
    "verl.experimental.fully_async_policy.fully_async_main": "fully_async_ppo_trainer",
}

_OVERRIDE = re.compile(r"""(["']?)(\+\+|\+|~|)([a-z_]\w*(?:\.\w+)+|model_engine)(?:=|(?=["']?$))""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\+?=")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_WHOLE_VARIABLE = re.compile(r""""?\$(?:(\w+)|\{(\w+)\}|\{\w+:?-([^{}]*)\})"?""")
_STRING = re.compile(r"""(?:\w+\+?=)?(["'])(.*)\1""", re.DOTALL)
_DECLARERS = ("export", "local", "readonly", "declare", "-a", "-r", "then", "else", "do", "{")
_DEEPEST = 3


@dataclass(eq=False)
class _Override:
    word: Word
    match: re.Match[str]
    statement_line: int
    #: Whether words may be added beside it or it may go, which the whole value of a variable may not.
    has_company: bool


@dataclass
class _Command:
    words: list[Word]
    line: int
    overrides: list[_Override] = field(default_factory=list)
    #: The variable that it assigns.
    variable: str = ""

    def option(self, *names: str) -> str | None:
        return option(
            [word.text.strip("\"'") if word.text.startswith(("'-", '"-')) else word.text for word in self.words], *names
        )


def check(source: Source, job: Job) -> None:
    check_text(source, job, 0, len(source.text))


def check_text(source: Source, job: Job, start: int, end: int) -> None:
    script = _Script(source)
    script.read(start, end, 0)
    launches = [command for command in script.commands if _starts_python(command)]
    claimed: set[_Override] = set()
    for command in launches:
        module = script.text_of(command.option("-m"))
        releases, line = job.releases, command.line
        if re.fullmatch(r"verl(\.\w+)+", module):
            start = next((word.start for word in command.words if module in word.text), command.words[0].start)
            releases = absence.report(source, job, start, module, "missing-entry-point", line)
        # With one job, a word that stands anywhere else can only be meant for it too.
        feeding = script.commands if len(launches) == 1 else script.feeding(command)
        overrides = [override for other in feeding for override in other.overrides if override not in claimed]
        overrides.sort(key=lambda override: override.word.start)
        claimed.update(overrides)
        launch = _launch(script, job, command, module, overrides) if overrides else None
        if launch and releases and not _is_translated(command):
            launch.releases = releases
            by_setting = dict(zip(launch.settings, overrides, strict=True))
            for setting, rewrite in keys.judge(source, job, launch).items():
                edits = _edits(source, by_setting[setting], setting, rewrite.settings)
                for finding in rewrite.findings:
                    finding.edits = edits


class _Script:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.commands: list[_Command] = []
        self.chooses_groups = False
        self.assignments: dict[str, list[_Command]] = {}

    def read(self, start: int, end: int, depth: int, outer: _Command | None = None) -> None:
        """Reads a stretch of the script, or the text of a string inside the command ``outer``."""
        found = list(commands(self.source.text, start, end))
        for words in found:
            while len(words) > 1 and words[0].text in _DECLARERS:
                words = words[1:]
            if words[0].text in ("echo", "printf"):
                continue
            command = _Command(words, outer.line if outer else self.source.line_at(words[0].start))
            self.commands.append(command)
            assignment = _ASSIGNMENT.match(words[0].text)
            if outer:
                command.variable = outer.variable
            elif assignment and (len(words) == 1 or self.source.text.startswith("(", words[0].end)):
                command.variable = assignment[1]
            self.assignments.setdefault(command.variable, []).append(command)
            for word in words:
                self.chooses_groups |= bool(re.search(r"(?<![\w.])model_engine|\w@[\w.]+=", word.text))
                if (match := _OVERRIDE.match(word.text)) and (match[0].endswith("=") or match[2] == "~"):
                    has_company = outer is None or len(words) > 1 or len(found) > 1
                    command.overrides.append(_Override(word, match, command.line, has_company))
                elif depth < _DEEPEST and (string := _STRING.fullmatch(word.text)) and re.search(r"[=\s]", string[2]):
                    self.read(word.start + string.start(2), word.start + string.end(2), depth + 1, command)

    def feeding(self, launch: _Command) -> list[_Command]:
        """A command, and the assignments of the variables that it expands."""
        reached, seen = [launch], {"", launch.variable}
        reached += [
            other for other in self.assignments.get(launch.variable, []) if launch.variable and other is not launch
        ]
        for command in reached:
            for name in (name for word in command.words for name in _VARIABLE.findall(word.text)):
                reached += self.assignments.get(name, []) if name not in seen else []
                seen.add(name)
        return reached

    def option(self, launch: _Command, *names: str) -> str | None:
        return next(filter(None, (command.option(*names) for command in self.feeding(launch))), None)

    def expand(self, text: str) -> tuple[str | None, bool]:
        """What the shell makes of ``text``, and whether the environment cannot change that."""
        is_fixed = True
        for _ in range(2 * _DEEPEST):
            variable = _WHOLE_VARIABLE.fullmatch(text)
            if variable is None:
                break
            if variable[3] is not None:
                text, is_fixed = variable[3], False
                continue
            assigned = self.assignments.get(variable[1] or variable[2], [])
            if len(assigned) != 1 or len(assigned[0].words) != 1:
                return None, False
            text = assigned[0].words[0].text.partition("=")[2]
        if re.search(r"[$`]", re.sub(r"^'[^']*'$|\\\$", "", text)):
            return None, False
        try:
            return "".join(shlex.split(text)).replace("\\$", "$"), is_fixed
        except ValueError:
            return None, False

    def text_of(self, word: str | None) -> str:
        return self.expand(word or "")[0] or ""

    def setting(self, override: _Override) -> Setting:
        quote, prefix, key = override.match.groups()
        written = quote + override.word.text[override.match.end() :]
        text, is_fixed = self.expand(written)
        value = Opaque("", deletes=True) if prefix == "~" else UNKNOWN if text is None else _value(text)
        is_literal = text is not None and not _WHOLE_VARIABLE.fullmatch(written)
        offset = override.word.start + len(quote)
        return Setting(key, value, offset, prefix, is_literal, is_fixed, override.statement_line)


def _starts_python(command: _Command) -> bool:
    texts = [word.text.strip("\"'") for word in command.words]
    if "pip" in texts or "-c" in texts[:3]:
        return False
    runs_module = any(flag == "-m" and re.match(r"[\w$][\w${}]*\.|\$", name) for flag, name in pairwise(texts))
    return runs_module or (
        any(text.endswith(".py") and "=" not in text for text in texts)
        and any("python" in text.lower() or "torchrun" in text for text in texts)
    )


def _is_translated(command: _Command) -> bool:
    """Whether ``verl-compat run`` starts it."""
    texts = [word.text.rpartition("/")[2].replace("-", "_") for word in command.words]
    return ("verl_compat", "run") in pairwise(texts)


def _launch(script: _Script, job: Job, command: _Command, module: str, overrides: list[_Override]) -> Launch | None:
    settings = [script.setting(override) for override in overrides]
    name = ENTRY_POINTS.get(module)
    if name is None and (
        module.startswith("verl.") or not any(s.key.startswith("actor_rollout_ref.") for s in settings)
    ):
        return None
    if chosen := script.option(command, "--config-name", "-cn"):
        own_name = script.text_of(chosen).removesuffix(".yaml")
        name = own_name if name and own_name in CONFIG_NAMES else job.project.base_config(own_name)
        is_stock = name == own_name
    else:
        is_stock = name is not None
    migrates = module in ENTRY_POINTS and not module.endswith("_sync")
    named = " ".join(setting.key for setting in settings)
    backends: tuple[str | None, ...] = (None,)
    if is_stock and name == "ppo_trainer" and not script.chooses_groups:
        backends = ("fsdp",)
    elif ".megatron." in named and ".fsdp" in named and len(command.overrides) < len(overrides):
        backends = ("fsdp", "megatron")
    return Launch(
        settings,
        job.releases,
        name,
        is_stock,
        migrates or job.project.mentions("migrate_legacy_reward_impl"),
        "async_training." in named,
        backends,
    )


@cache
def _value(text: str) -> Any:
    try:
        (override,) = parse_overrides([f"value={text}"])
    except ConfigError:
        return UNKNOWN  # how Hydra reads a value does not depend on verl's release
    return override.values.get("value", {"": UNKNOWN})


def _edits(source: Source, override: _Override, old: Setting, new: list[tuple[str, str, Any]]) -> tuple[Edit, ...]:
    word, match = override.word, override.match
    if len(new) != 1 and not override.has_company:
        return ()
    if not new:
        return (_deletion(source, word),)
    words = []
    for prefix, key, value in new:
        if value == old.value:
            words.append(match[1] + prefix + key + word.text[match.end(3) :])
        elif re.fullmatch(r"[\w./+-]+", spelled := _spelled(value)) and _value(spelled) == value:
            words.append(f"{match[1]}{prefix}{key}={spelled}{match[1]}")
        else:
            return ()
    return (Edit(word.start, word.end, " ".join(words)),)


def _spelled(value: Any) -> str:
    return "null" if value is None else str(value)


def _deletion(source: Source, word: Word) -> Edit:
    number = source.line_at(word.start)
    line_start, line = source.line_starts[number - 1], source.line(number)
    if line.strip() == word.text and not (number > 1 and source.line(number - 1).rstrip("\r\n").endswith("\\")):
        return Edit(line_start, line_start + len(line), "")
    start = line_start + len(source.text[line_start : word.start].rstrip(" \t"))
    if start == line_start and number > 1 and (above := source.line(number - 1).rstrip("\r\n")).endswith("\\"):
        start = source.line_starts[number - 2] + len(above[:-1].rstrip(" \t"))
    return Edit(start, word.end, "")
