"""Config files: read as OmegaConf reads them, within limits, and written back with their comments."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import yaml
from yaml.reader import Reader, ReaderError

from verl_compat.catalog.source import decode
from verl_compat.config.display import cause_of, pasted_character, printable
from verl_compat.config.tree import MAX_DEPTH, MAX_VALUES
from verl_compat.errors import ConfigError

T = TypeVar("T")

MAX_BYTES = 4 << 20

#: PyYAML may be built without libyaml.
LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DUMPER: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Loader(LOADER):
    pass


class _Dumper(_DUMPER):
    pass


for _side in (_Loader, _Dumper):
    # OmegaConf reads 1e-6 as a number and 2025-01-01 as text. YAML 1.1 has both the other way round.
    _side.yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(":timestamp")]
        for first, resolvers in _side.yaml_implicit_resolvers.items()
    }
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(_\d+)*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


class _AnyTagLoader(_Loader):
    def construct_tagged(self, tag: str, node: yaml.Node) -> object:
        return {tag: getattr(self, f"construct_{type(node).__name__.removesuffix('Node').lower()}")(node)}


_AnyTagLoader.add_multi_constructor("", _AnyTagLoader.construct_tagged)


class _RefusalError(yaml.MarkedYAMLError):
    """The text is YAML, and we do not take it."""


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a YAML file. Raises OSError if it cannot be read, and ConfigError if it is no config."""
    with open(path, "rb") as file:
        return parse_yaml(file.read(MAX_BYTES + 1), os.fspath(path))


def parse_yaml(text: bytes, name: str) -> dict[str, Any]:
    settings = _load(text, name, lambda: yaml.load(text, _Loader))
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{name} holds a {type(settings).__name__}. A config is a mapping of `key: value` lines.")
    return settings or {}


def parse_documents(text: bytes, name: str) -> list[object]:
    """All that a YAML file of any tool holds."""
    return _load(text, name, lambda: list(yaml.load_all(text, _AnyTagLoader)))


def _load(text: bytes, name: str, load: Callable[[], T]) -> T:
    """No error quotes the file, since the line of a fault may hold a password."""
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        _check_shape(text)
        return load()
    except yaml.MarkedYAMLError as error:
        where = f"{name}, line {error.problem_mark.line + 1}" if error.problem_mark else name
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise ConfigError(f"{where}: {problem_of(error, decode(text))}{context}.") from None
    except ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{name}, line {line}: {error.reason}. Save the file as UTF-8 text.") from None
    except (ValueError, KeyError, AttributeError) as error:
        raise ConfigError(f"{name}: a value does not fit its YAML type: {cause_of(error)}") from None


def problem_of(error: yaml.MarkedYAMLError, text: str) -> str:
    """The parser's words, or else the character that the eye cannot see."""
    line = error.problem_mark.line if error.problem_mark else 0
    near = _lines(text.removeprefix("\ufeff"))[max(line - 1, 0) : line + 1]
    if isinstance(error, _RefusalError):
        return printable(str(error.problem))
    if any(re.match(r" *\t\s*[^\s#]", each) for each in near):
        return "YAML cannot be indented with a tab. Use spaces"
    if any(each.startswith("```") for each in near):
        return "``` is Markdown's fence, and no YAML. Delete those lines"
    name = pasted_character("".join(near))
    return cause_of(ValueError(error.problem)) + f". This line or the one before has {name}" * bool(name)


def misprint(event: yaml.ScalarEvent, is_key: bool) -> str | None:
    """YAML takes a pasted space or quote for a letter, so the file has other keys or values than it shows."""
    if event.style or event.value.isascii():
        return None
    found = re.findall(
        r"^\W|\W$" if is_key else r"^[\s\u200b]|[\s\u200b]$|^[\w.]+:\s|^[a-z_.]+\uff1a|^[\u2018\u201c]\S*$", event.value
    )
    name = pasted_character("".join(found))
    return name and f"this {'key' if is_key else 'value'} has {name}. Type it again, or put it in plain quotes"


def text_of(data: bytes) -> str:
    """The text of a file that `parse_yaml` has accepted. YAML may be UTF-16 too."""
    return decode(data, Reader(data).encoding).removeprefix("\ufeff")


def dump_yaml(settings: Mapping[str, object]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


@dataclass
class _Collection:
    anchor: str | None
    nodes_before: int
    characters_before: int
    #: None for a list.
    keys: set[str] | None
    items: int = 0


def _check_shape(text: bytes) -> None:
    """Finds repeated keys, and measures the document with its aliases expanded, before anything is built."""
    nodes = characters = 0
    sizes: dict[str | None, tuple[int, int]] = {}
    parents: list[_Collection] = []
    for event in yaml.parse(text, LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            done = parents.pop()
            sizes[done.anchor] = nodes - done.nodes_before, characters - done.characters_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_key = bool(parents) and _is_key(event, parents[-1])
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                _refuse("an alias needs its complete anchor before it. Quote a text that begins with *", event)
            size = sizes[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            if problem := misprint(event, is_key):
                _refuse(problem, event)
            size = sizes[event.anchor] = int(not is_key), len(event.value)
        else:
            keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
            parents.append(_Collection(event.anchor, nodes, characters, keys))
            size = 1, 0
        nodes, characters = nodes + size[0], characters + size[1]
        if len(parents) > MAX_DEPTH:
            _refuse(f"the nesting passes the limit of {MAX_DEPTH} levels", event)
        if nodes > MAX_VALUES or characters > MAX_BYTES:
            _refuse(f"with aliases expanded, it passes the limit of {MAX_VALUES:,} values or 4 MiB", event)


def _is_key(event: yaml.NodeEvent, parent: _Collection) -> bool:
    parent.items += 1
    if parent.keys is None or parent.items % 2 == 0:
        return False
    if isinstance(event, yaml.ScalarEvent) and event.value != "<<":
        if event.value in parent.keys:
            _refuse(f"{event.value} is set twice in one section", event)
        parent.keys.add(event.value)
    return True


def _refuse(problem: str, event: Any) -> NoReturn:
    raise _RefusalError(problem=problem, problem_mark=event.start_mark)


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
