"""Carries the comments of a YAML file over to its translation."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from verl_compat.config.yaml_file import LOADER


def package_of(text: str) -> str | None:
    """What the ``# @package`` header says. Hydra reads it only among the comments at the top."""
    top = re.match(r"\ufeff?(?:[ \t]*(?:#[^\r\n]*)?\r?\n)*", text)
    header = re.search(r"#\s*@package[ \t]+(\S+)", top[0] if top else "")
    return header[1] if header else None


def with_comments(new: str, old: str, homes: Mapping[str, str]) -> str:
    """``new`` with each comment of ``old`` above or beside its key, which ``homes`` may have renamed.

    The comments at the top stay there. Those of a key that is gone go to the next key.
    """
    old_lines, new_lines = _lines(old), _lines(new.rstrip("\n"))
    old_keys, comments = _read(old, old_lines)
    places = {key: line for line, key in _read(new, new_lines)[0].items()}
    first = min(old_keys, default=len(old_lines))
    top = [comments.pop(line) for line in sorted(comments) if line < first]
    above: dict[int, list[str]] = {}
    waiting: list[str] = []
    for line in sorted({*old_keys, *comments}):
        waiting += [comments[line]] if line in comments else []
        key = old_keys.get(line)
        place = None if key is None else places.get(homes.get(key, key))
        if place is not None:
            # After the first line of a quoted text, a comment would be a part of it.
            if line in comments and not re.search(r": ['\"]| #", new_lines[place]):
                new_lines[place] += f"  {waiting.pop()}"
            above.setdefault(place, []).extend(waiting)
            waiting = []
    lines = list(top)
    for place, line_text in enumerate(new_lines):
        indent = line_text[: len(line_text) - len(line_text.lstrip())]
        lines += [*(indent + comment for comment in above.get(place, ())), line_text]
    return "\n".join([*lines, *waiting, ""])


def _lines(text: str) -> list[str]:
    return re.split("\r\n|[\r\n\x85\u2028\u2029]", text)


def _read(text: str, lines: list[str]) -> tuple[dict[int, str], dict[int, str]]:
    """The dotted key that begins each line, and the comment that ends it."""
    keys: dict[int, str] = {}
    text_ends: dict[int, int] = {}
    for key, event in _scalars(text):
        start, end = event.start_mark, event.end_mark
        if key:
            keys.setdefault(start.line, key)
        is_block = event.style in ("|", ">")
        text_ends.update((line, len(lines[line])) for line in range(start.line + is_block, end.line))
        text_ends[end.line] = end.column
    found = {number: re.search(r"(?<!\S)#.*", line[text_ends.get(number, 0) :]) for number, line in enumerate(lines)}
    return keys, {number: match[0].rstrip() for number, match in found.items() if match}


def _scalars(text: str) -> Iterator[tuple[str, Any]]:
    """Each scalar, with its dotted path if it is a key outside any list."""
    names: list[str | None] = []
    expects_key: list[bool] = []
    for event in yaml.parse(text, LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            del names[-1], expects_key[-1]
        elif isinstance(event, yaml.NodeEvent):
            is_key = bool(names) and names[-1] is not None and expects_key[-1]
            if names:
                expects_key[-1] = not is_key
            if isinstance(event, yaml.ScalarEvent):
                if is_key:
                    names[-1] = event.value
                yield ".".join(map(str, names)) if is_key and None not in names else "", event
            elif isinstance(event, yaml.CollectionStartEvent):
                names.append("" if isinstance(event, yaml.MappingStartEvent) else None)
                expects_key.append(True)
