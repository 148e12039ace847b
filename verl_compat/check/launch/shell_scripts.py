"""Finds the jobs that a shell script starts, has each judged, and edits the overrides on which they all agree."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

from verl_compat.check.findings import Edit, Finding, Source, UnreadableError
from verl_compat.check.launch import jobs, shell_words
from verl_compat.check.launch.configs import configs_of
from verl_compat.check.launch.keys import Setting
from verl_compat.check.launch.shell_text import Piece, Text, Word
from verl_compat.check.project import FileTask

#: verl's entry points that train with the trainer's config, and the primary config of each.
ENTRY_POINTS = {
    "verl.trainer.main_ppo": "ppo_trainer",
    "verl.trainer.main_ppo_v0": "ppo_trainer",
    "verl.trainer.main_ppo_sync": "ppo_trainer",
    "verl.experimental.fully_async_policy.fully_async_main": "fully_async_ppo_trainer",
}

_MEANT_FOR_VERL = re.compile(r"""(?<![\w.${:-])(\w+(?:\.\w+)+)["']?=|-m\s+(verl\.[\w.]+)""")
_INLINE_PYTHON = re.compile(r"(?:from|import) (verl\.[\w.]+)")


def check(source: Source, task: FileTask) -> None:
    if "\r" in source.text and "\n" not in source.text:
        raise UnreadableError("its lines end in CR alone, so the shell sees one line. Save it with LF")
    check_text(source, task, Text([Piece(source.text, 0, True)]), 0, len(source.text))


def check_text(source: Source, task: FileTask, text: Text, start: int, end: int) -> None:
    """``text`` is what the shell gets of the file from ``start`` to ``end``."""
    configs = configs_of(task.project)

    def open_script(path: str) -> str | None:
        file = configs.locate(path, source.path.parent)
        return configs.text_of(file) if file and file != source.path else None

    try:
        reading = shell_words.read(text, open_script)
    except RecursionError:
        raise UnreadableError("it is nested too deeply") from None
    followed = sorted(reading.remarks | check_commands(source, task, reading.commands))
    meant = [m for m in _MEANT_FOR_VERL.finditer(source.text, start, end) if m[2] or jobs.is_only_verl(m[1])]
    unused = next((match for match in meant if not _is_within(match.start(match.lastindex or 0), followed)), None)
    if meant and reading.doubts:
        source.add_unchecked(min(reading.doubts), source.path.name, "The script could not be followed here")
    elif unused and not task.project.is_sourced(source.path.name):
        subject = unused[1] or unused[2]
        source.add_unchecked(unused.start(), subject, f"`{subject}` was not checked: it reaches no job that we can see")
    remarks, inline = sorted(reading.remarks), _INLINE_PYTHON.finditer(source.text, start, end)
    if found := next((match for match in inline if not _is_within(match.start(), remarks)), None):
        source.add_unchecked(found.start(), found[1], "Python code inside a script was not checked")


def check_commands(source: Source, task: FileTask, commands: Iterable[list[Word]]) -> set[tuple[int, int]]:
    """Gives the stretches of the file that reached a Python program."""
    first = len(source.findings)
    judged: set[tuple[Word, Word]] = set()
    offers: dict[int, set[tuple[Edit, ...]]] = {}
    fixed: list[tuple[int, Finding]] = []
    unadded: dict[int, str] = {}
    for words in commands:
        start = jobs.find_start(words)
        pairs = {(start.word, word) for word in (start.word, *start.arguments)} if start else judged
        # A sweep of loops has many jobs, and few that bring a new word.
        if start is None or pairs <= judged or all(word.start < 0 for _, word in pairs):
            continue
        judged |= pairs
        rewrites = jobs.judge(source, task, start, _is_translated(words))
        for word, match in ((word, match) for word in start.arguments if (match := jobs.OVERRIDE.match(word.text))):
            place = Text(word.pieces).cut(0, 1)[0].start
            unadded |= {} if "+" in match[1] or place < 0 else {place: match[3]}
            setting, rewrite = rewrites.get(word, (None, None))
            offers.setdefault(place, set()).add(
                _edits(source, word, setting, rewrite.settings) if setting and rewrite else ()
            )
            fixed += [(place, finding) for finding in rewrite.findings] if rewrite else []
    for place, finding in fixed:
        finding.edits = next(iter(offers[place])) if len(offers[place]) == 1 else ()
    task.project.overridden.update(
        key for place, key in unadded.items() if offers[place] == {()} or len(offers[place]) > 1
    )
    source.merge_findings(first)
    return {(p.start, p.start + len(p.text)) for _, word in judged for p in word.pieces if p.is_in_place}


def _is_within(offset: int, stretches: list[tuple[int, int]]) -> bool:
    before = bisect_right(stretches, (offset + 1, 0))
    return any(end > offset for _, end in stretches[max(before - 4, 0) : before])


def _is_translated(words: list[Word]) -> bool:
    """Whether ``verl-compat run`` starts it."""
    return ("verl_compat", "run") in pairwise(word.text.rpartition("/")[2].replace("-", "_") for word in words)


def _edits(source: Source, word: Word, old: Setting, new: list[tuple[str, str, object]]) -> tuple[Edit, ...]:
    match = jobs.OVERRIDE.match(word.text)
    name = Text(word.pieces).span(0, match.end(3)) if match and match[3] == old.key else None
    if name is None:
        return ()
    if len(new) == 1 and new[0][2] == old.value:
        return (Edit(*name, new[0][0] + new[0][1]),)
    if word.start == word.end:
        return ()  # the whole value of a variable, which cannot go or become two words
    if not new:
        return (_deletion(source, word),)
    before, after = source.text[word.start : name[0]], source.text[name[1] : word.end]
    words = []
    for prefix, key, value in new:
        spelled = "null" if value is None else str(value)
        if value == old.value:
            words.append(before + prefix + key + after)
        elif before in ("", "'", '"') and re.fullmatch(r"[\w./+-]+", spelled) and jobs.value_of(spelled) == value:
            words.append(f"{before}{prefix}{key}={spelled}{before}")
        else:
            return ()
    return (Edit(word.start, word.end, " ".join(words)),)


def _deletion(source: Source, word: Word) -> Edit:
    number = source.line_at(word.start)
    line_start, line = source.line_starts[number - 1], source.line(number)
    is_alone = line.strip() == source.text[word.start : word.end]
    if is_alone and not (number > 1 and source.line(number - 1).rstrip("\r\n").endswith("\\")):
        return Edit(line_start, line_start + len(line), "")
    start = line_start + len(source.text[line_start : word.start].rstrip(" \t"))
    if start == line_start and number > 1 and (above := source.line(number - 1).rstrip("\r\n")).endswith("\\"):
        start = source.line_starts[number - 2] + len(above[:-1].rstrip(" \t"))
    return Edit(start, word.end, "")
